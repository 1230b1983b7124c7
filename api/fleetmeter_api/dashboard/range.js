// The time that the address asks for: a range for speeds and calls, and a billing month for money.

import { setting } from "./address.js";
import { bucketEdges, DAY_MS, fromClockText, HOUR_MS, MINUTE_MS, monthAfter, monthOf } from "./calendar.js";

export const DEFAULT_SINCE = "168h";
export const PRESETS = { "1h": "1 h", "24h": "24 h", "168h": "7 d", "720h": "30 d" };

const POINTS_MAX = 6500;
// The finest bucket that keeps a chart to about 200 bars.
const BUCKETS = [
  ["minute", 4 * HOUR_MS],
  ["hour", 9 * DAY_MS],
  ["day", 200 * DAY_MS],
  ["month", Infinity],
];

/** The two ends in the address, in whatever order. One that cannot be read is NaN. */
export function askedEnds() {
  const now = Date.now();
  const [since, until] = [setting("since") ?? DEFAULT_SINCE, setting("until") ?? "0m"];
  return { since: instant(since, now), until: instant(until, now) };
}

/** Fixed to one instant, so that the panels of a page agree with each other. */
export function currentRange() {
  const { since, until } = askedEnds();
  for (const [time, name, end] of [
    [since, "since", "start"],
    [until, "until", "end"],
  ]) {
    if (isNaN(time))
      throw new RangeError(`The range's ${end}, “${setting(name)}”, is not a date, a time, or a span such as 24h.`);
  }
  if (since >= until) throw new RangeError("The range must begin before it ends.");
  const [bucket] = BUCKETS.find(([, spanMaxMs]) => until - since <= spanMaxMs);
  return { since: new Date(since), until: new Date(until), bucket };
}

/** The range with longer buckets, if so many series would otherwise have too many points between them. */
export function coarsened(range, seriesCount) {
  const next = BUCKETS[BUCKETS.findIndex(([bucket]) => bucket === range.bucket) + 1];
  const isTooFine = seriesCount * bucketEdges(range).length > POINTS_MAX;
  return isTooFine && next ? { ...range, bucket: next[0] } : range;
}

/** The month in the address, or else the one in which its fixed range begins, or else the present one. */
export function currentMonth() {
  const month = setting("month");
  if (month && !/^2\d{3}-(0[1-9]|1[0-2])$/.test(month))
    throw new RangeError(`“${month}” is not a month such as 2026-12.`);
  return month ?? monthOf((setting("until") && askedEnds().since) || Date.now());
}

export const monthPeriod = (month) => ({ since: `${month}-01`, until: `${monthAfter(month)}-01` });

function instant(text, now) {
  const [, count, unit] = /^(\d+)([mhd])$/.exec(text) ?? [];
  if (unit) return +new Date(now - count * { m: MINUTE_MS, h: HOUR_MS, d: DAY_MS }[unit]);
  if (!/^\d{4}-\d\d-\d\d/.test(text)) return NaN;
  return /T.*(Z|[+-]\d\d:?\d\d)$/.test(text) ? Date.parse(text) : fromClockText(text);
}
