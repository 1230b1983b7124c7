import { setting } from "./address.js";
import { ApiError, ask, url } from "./api.js";
import { monthOf } from "./calendar.js";
import { currentMonth, currentRange } from "./range.js";

// Statements take long to work out, so those of an open page are asked for less often than the rest.
const MONEY_KEPT_MS = 30_000;

const LEFT = new ApiError(0, "The page was left.");

let money;
export const forgetMoney = () => (money = undefined);

/** One refresh of a page: its range, month and filters, and the answers that its panels share. */
export class View {
  #answers = new Map();
  #money;
  #isLeft = false;

  constructor(viewer, { filters = [], byRange, byMonth }) {
    if (!(performance.now() - money?.since < MONEY_KEPT_MS))
      money = { since: performance.now(), answers: new Map(), last: Promise.resolve() };
    this.#money = money;
    this.viewer = viewer;
    this.filters = Object.fromEntries(filters.map((name) => [name, setting(name)]));
    this.month = byMonth ? currentMonth() : monthOf(Date.now());
    if (byRange) {
      this.range = currentRange();
      this.period = { since: this.range.since, until: this.range.until };
    }
  }

  /** Drops the statements that still wait for their turn. */
  leave() {
    this.#isLeft = true;
  }

  /** `route` is a report's name, such as "nodes", or a method and a path, such as "PUT budgets". */
  may(route) {
    return may(this.viewer, route);
  }

  get(route, parameters) {
    const target = url(route, parameters);
    if (!this.#answers.has(target)) this.#answers.set(target, ask(target));
    return this.#answers.get(target);
  }

  /**
   * Like `get`, but later refreshes share the answer for a while, unless it failed. These are asked for one at a time:
   * together they would be no quicker, and would hold up the other panels. Each names the version of the books that the
   * last one read, so that the panels add up to the cent while calls keep coming.
   */
  money(route, parameters) {
    const [kept, target] = [this.#money, url(route, parameters)];
    if (!kept.answers.has(target)) {
      const answer = kept.last.then(async () => {
        if (this.#isLeft) throw LEFT;
        const found = await this.get(route, { ...parameters, version: kept.version });
        kept.version = found.version;
        return found;
      });
      kept.answers.set(target, answer);
      kept.last = answer.catch(() => kept.answers.delete(target));
    }
    return kept.answers.get(target);
  }

  /** The rows of a report that a panel can do without. There are none if it fails, or is not for this key. */
  async optional(route, parameters) {
    return (this.may(route) && (await this.get(route, parameters).catch(doWithout))?.data) || [];
  }

  /** A report over the page's range and filters. */
  report(route, parameters) {
    return this.get(route, { ...this.period, ...this.filters, ...parameters });
  }

  async rows(route, parameters) {
    return (await this.report(route, parameters)).data;
  }

  /** The month's statement, within the page's filters. */
  statement(by, parameters) {
    return this.money("statement", { month: this.month, by, ...this.filters, ...parameters });
  }

  /** Whether a row from a route that takes no filters passes the page's. */
  admits(row) {
    return Object.entries(this.filters).every(([name, value]) => !value || !(name in row) || row[name] === value);
  }
}

export function may(viewer, route) {
  const [path, method = "GET"] = route.split(" ").reverse();
  return viewer.routes.includes(`${method} /v1/${path}`);
}

/** For an answer that a panel can do without. */
export function doWithout(error) {
  if (!(error instanceof ApiError)) throw error;
}
