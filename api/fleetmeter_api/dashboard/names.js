// How rows are named in charts. Within a dimension, a name has one colour throughout.

export const modelName = ({ provider = "local", model }) => (provider === "local" ? model : `${provider}/${model}`);

export const BY_TENANT = { dimension: "tenant", name: (row) => row.tenant };
export const BY_MODEL = { dimension: "model", name: modelName };
export const BY_SERVER = { dimension: "server", name: (row) => `${row.node} · ${modelName(row)}` };
