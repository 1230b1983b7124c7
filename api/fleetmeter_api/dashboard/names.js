// How rows are named, and where a name leads.

import { pageAddress } from "./address.js";
import { label } from "./parts.js";

export const modelName = ({ provider = "local", model }) => (provider === "local" ? model : `${provider}/${model}`);
export const serverName = (row) => `${row.node} · ${modelName(row)}`;

export const nodeLink = (node) => label(node, pageAddress("node", { node, tenant: null, model: null }));
export const tenantLink = (tenant) => label(tenant, pageAddress("tenant", { tenant, node: null, model: null }));
