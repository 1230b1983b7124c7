// The line on every page that says which parts of Fleetmeter or of the fleet are down.

import { pageAddress } from "./address.js";
import { ask, url } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { may } from "./view.js";

const NAMES_MAX = 3;
const NOUNS = { proxy: "proxies", server: "model servers", shipper: "shippers", worker: "workers", api: "APIs" };

export const roleName = (role) => ({ api: "API", server: "Model server" })[role] ?? format.words(role);

/** Nothing if all is well. */
export async function outages(viewer) {
  // A tenant's key may not list the roles. It can still learn that its figures have stopped moving.
  if (!may(viewer, "roles")) {
    const { problem } = await fetch("healthz")
      .then((reply) => reply.json())
      .catch(() => ({}));
    return problem ? [h("span", `New calls may be missing from these figures. ${problem}`)] : [];
  }
  const { data } = await ask(url("roles"));
  const troubled = data.filter(({ state }) => state !== "up");
  const isStoring = data.some(({ role, state }) => role === "worker" && state === "up");
  return [...Map.groupBy(troubled, ({ role }) => role)].map(([role, rows]) => {
    const page = role === "proxy" || role === "server" ? "fleet" : "pipeline";
    const text =
      role === "worker" && !isStoring ? "No worker is running, so new calls are not counted yet." : sentence(rows);
    return h("a", { href: pageAddress(page, { node: null, model: null, tenant: null }) }, text);
  });
}

function sentence(rows) {
  const [{ role, name, state }] = rows;
  if (rows.length === 1) return `${roleName(role)} ${name} is ${state}.`;
  const names = rows.slice(0, NAMES_MAX).map((row) => row.name);
  return `${rows.length} ${NOUNS[role]} are not up: ${names.join(", ")}${rows.length > NAMES_MAX ? " and more" : ""}.`;
}
