// What several pages say alike.

import { address } from "../address.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { DAY_MS } from "../range.js";
import { doWithout } from "../view.js";

export const NO_CALLS = [
  "No calls in this range",
  "Widen the range or clear the filters. To meter a server, run `fleetmeter up --upstream URL` and call it through the proxy.",
];

/** A total of nothing but unpriced calls is null, which is not the same as free. */
export const costOf = (row) => (row.cost === null && row.calls !== 0 ? "unpriced" : format.money(row.cost ?? 0));

export const share = (part, whole) => (+whole ? part / whole : null);

/** A panel for a range without calls, which points to the last week that has some, as after importing an old log. */
export const CALLS_ELSEWHERE = {
  hidden: true,
  async show(view) {
    const newest = async (period) =>
      (await view.get("calls", { ...period, ...view.filters, limit: 1 }).catch(doWithout))?.data[0];
    const last = (await newest(view.period)) ? undefined : await newest({});
    if (!last) return null;
    const until = d3.time.day.offset(d3.time.day.floor(new Date(last.ended_at)), 1);
    const week = address({ since: new Date(until - 7 * DAY_MS).toISOString(), until: until.toISOString() });
    return h(
      "p.notice",
      `This range has no calls. The last one was on ${format.date(last.ended_at)}. `,
      h("a.link", { href: week }, "Show that week"),
    );
  },
};
