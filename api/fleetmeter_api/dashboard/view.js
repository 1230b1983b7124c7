import { setting } from "./address.js";
import { ApiError, ask, url } from "./api.js";
import { BY_MODEL, BY_SERVER, BY_TENANT } from "./names.js";
import { currentRange, ZONE } from "./range.js";
import { reserveColors } from "./series.js";

// Settles once the busiest names have their colours.
let colored;

/** One refresh of a page: its range and filters, and the answers that its panels share. */
export class View {
  #answers = new Map();

  constructor(viewer, filterNames) {
    this.viewer = viewer;
    this.range = currentRange();
    this.period = { since: this.range.since, until: this.range.until, tz: ZONE };
    this.filters = Object.fromEntries(filterNames.map((name) => [name, setting(name)]));
    colored ??= this.#chooseColors();
  }

  async get(route, parameters) {
    const [answer] = await Promise.all([this.#ask(route, parameters), colored]);
    return answer;
  }

  /** Usage by a tenant's or a server's names, whatever the filters. Panels say what is wrong if there is none. */
  async unfiltered(name) {
    const by = name === "tenant" ? name : "node,provider,model";
    return (await this.#ask("usage", { ...this.period, by }).catch(doWithout))?.data ?? [];
  }

  /** From the whole fleet, so that colours depend on neither the page that was opened first nor its filters. */
  async #chooseColors() {
    const [tenants, servers] = await Promise.all([this.unfiltered("tenant"), this.unfiltered("node")]);
    reserveColors(tenants, BY_TENANT);
    reserveColors(servers, BY_SERVER);
    reserveColors(servers, BY_MODEL);
  }

  #ask(route, parameters) {
    const target = url(route, parameters);
    if (!this.#answers.has(target)) this.#answers.set(target, ask(target));
    return this.#answers.get(target);
  }

  /** A report over the page's range and filters. */
  report(route, parameters) {
    return this.get(route, { ...this.period, ...this.filters, ...parameters });
  }

  async rows(route, parameters) {
    return (await this.report(route, parameters)).data;
  }

  /** Whether a row from a route that takes no filters passes the page's. */
  admits(row) {
    return Object.entries(this.filters).every(([name, value]) => !value || !(name in row) || row[name] === value);
  }
}

/** For an answer that a panel can do without, as when the key may not see it. */
export function doWithout(error) {
  if (!(error instanceof ApiError)) throw error;
}
