// What several pages say alike.

import * as format from "../format.js";

export const NO_CALLS = [
  "No calls in this range",
  "Widen the range or clear the filters. To meter a server, run `fleetmeter up --upstream URL` and call it through the proxy.",
];

export const modelName = ({ provider = "local", model }) => (provider === "local" ? model : `${provider}/${model}`);

/** A model on a node, which has one colour throughout. */
export const BY_SERVER = { dimension: "server", name: (row) => `${row.node} · ${modelName(row)}` };

/** A total of nothing but unpriced calls is null, which is not the same as free. */
export const costOf = (row) => (row.cost === null && row.calls !== 0 ? "unpriced" : format.money(row.cost ?? 0));

export const share = (part, whole) => (+whole ? part / whole : null);
