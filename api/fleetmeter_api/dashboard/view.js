import { setting } from "./address.js";
import { ask, url } from "./api.js";
import { currentRange, ZONE } from "./range.js";

/** One refresh of a page: its range and filters, and the answers that its panels share. */
export class View {
  #answers = new Map();

  constructor(viewer, filterNames) {
    this.viewer = viewer;
    this.range = currentRange();
    this.period = { since: this.range.since, until: this.range.until, tz: ZONE };
    this.filters = Object.fromEntries(filterNames.map((name) => [name, setting(name)]));
  }

  get(route, parameters) {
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

  rowsOverTime(route, parameters) {
    return this.rows(route, { ...parameters, bucket: this.range.bucket });
  }

  /** Whether a row from a route that takes no filters passes the page's. */
  admits(row) {
    return Object.entries(this.filters).every(([name, value]) => !value || !(name in row) || row[name] === value);
  }
}

/** For what a panel can do without, if the key may not see it. */
export function unlessForbidden(error) {
  if (error.status !== 403) throw error;
}
