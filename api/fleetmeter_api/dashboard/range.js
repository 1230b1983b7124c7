import { setting } from "./address.js";

export const HOUR_MS = 3_600_000;
export const DAY_MS = 24 * HOUR_MS;
export const DEFAULT_SINCE = "168h";
export const PRESETS = { "1h": "1 h", "24h": "24 h", "168h": "7 d", "720h": "30 d" };
export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

const POINTS_MAX = 6500;
// The finest bucket that keeps a chart to about 200 bars.
const BUCKETS = [
  ["minute", 4 * HOUR_MS],
  ["hour", 9 * DAY_MS],
  ["day", 200 * DAY_MS],
  ["month", Infinity],
];

/** The range in the address, fixed to one instant so that the panels of a page agree with each other. */
export function currentRange() {
  const now = new Date();
  const since = instant("since", setting("since") ?? DEFAULT_SINCE, now);
  const until = setting("until") ? instant("until", setting("until"), now) : now;
  if (since >= until) throw new RangeError("The range must begin before it ends.");
  const [bucket] = BUCKETS.find(([, spanMaxMs]) => until - since <= spanMaxMs);
  return { since, until, bucket };
}

/** The range with the next bucket up, if so many series would otherwise have too many points between them. */
export function coarsened(range, seriesCount) {
  const points = seriesCount * d3.time[range.bucket].range(range.since, range.until).length;
  const next = BUCKETS[BUCKETS.findIndex(([bucket]) => bucket === range.bucket) + 1];
  return points > POINTS_MAX && next ? { ...range, bucket: next[0] } : range;
}

function instant(name, text, now) {
  const [, count, unit] = /^(\d+)([mhd])$/.exec(text) ?? [];
  const ago = count * { m: 60_000, h: HOUR_MS, d: DAY_MS }[unit];
  // Without a time of day, JavaScript would read a date as UTC.
  const time = new Date(unit ? now - ago : /^\d{4}-\d\d-\d\d$/.test(text) ? `${text}T00:00` : text);
  if (isNaN(time))
    throw new RangeError(`The address says ${name}=${text}. Write a date, a time, or a span such as 24h.`);
  return time;
}
