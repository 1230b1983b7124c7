// The dashboard knows Fleetmeter by its public API alone.

const KEY_ITEM = "fleetmeter-key";
const TIMEOUT_MS = 60_000;

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (secret) => sessionStorage.setItem(KEY_ITEM, secret),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

/** Relative, so that the dashboard also works under a reverse proxy's prefix. */
export function url(route, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null);
  const each = ([name, values]) => [values].flat().map((value) => [name, value.toISOString?.() ?? value]);
  const query = new URLSearchParams(given.flatMap(each));
  return `v1/${route}?${query}`;
}

async function request(target, { headers: given, ...options } = {}) {
  const headers = { ...given, ...(key.get() && { Authorization: `Bearer ${key.get()}` }) };
  const response = await fetch(target, { ...options, headers, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(() => {
    throw new ApiError(0, "Fleetmeter's API does not answer.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, typeof detail === "string" ? detail : `The API answered ${response.status}.`);
}

export const ask = async (target) => (await request(target)).json();

/** Make a change. The API takes a DELETE's fields in the query, and the others' as JSON. */
export async function send(method, route, fields, headers) {
  const answer =
    method === "DELETE"
      ? request(url(route, fields), { method, headers })
      : request(url(route), { method, headers, body: JSON.stringify(fields) });
  return (await answer).json();
}

/** A link cannot carry the key, so the file is fetched first. */
export async function download(target, name) {
  const href = URL.createObjectURL(await (await request(target)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), TIMEOUT_MS);
}
