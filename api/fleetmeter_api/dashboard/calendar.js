// Minutes, hours, days and months in the billing zone, whatever the browser's own. Times are milliseconds since 1970.

export const MINUTE_MS = 60_000;
export const HOUR_MS = 60 * MINUTE_MS;
export const DAY_MS = 24 * HOUR_MS;

let offsets;

export function useZone(timeZone) {
  offsets = new Intl.DateTimeFormat("en-US", { timeZone, timeZoneName: "longOffset" });
}

function offsetMs(time) {
  const [, sign, hours = 0, minutes = 0] = /GMT(?:([+-])(\d+):(\d+))?/.exec(offsets.format(time));
  return (sign === "-" ? -1 : 1) * (hours * HOUR_MS + minutes * MINUTE_MS);
}

/** What the zone's clocks show, as in 2026-12-01T10:00. */
export const clockText = (time) => new Date(+time + offsetMs(time)).toISOString().slice(0, 16);

/** The first instant at which the zone's clocks have reached a date or a time. NaN if the text is neither. */
export function fromClockText(text) {
  const shown = Date.parse(`${text.includes("T") ? text : `${text}T00:00`}Z`);
  if (isNaN(shown)) return NaN;
  const candidates = [shown - offsetMs(shown - DAY_MS), shown - offsetMs(shown + DAY_MS)];
  return Math.min(...candidates.filter((time) => time + offsetMs(time) >= shown));
}

export const monthOf = (time) => clockText(time).slice(0, 7);

export function monthAfter(month, count = 1) {
  const [year, number] = month.split("-");
  return new Date(Date.UTC(year, number - 1 + count)).toISOString().slice(0, 7);
}

export function bucketStart(bucket, time) {
  if (bucket === "month") return fromClockText(`${monthOf(time)}-01`);
  if (bucket === "day") return fromClockText(clockText(time).slice(0, 10));
  return time - ((+time + offsetMs(time)) % (bucket === "hour" ? HOUR_MS : MINUTE_MS));
}

// Each is more than the longest bucket of its kind, and less than two of the shortest.
const INTO_THE_NEXT_MS = { minute: MINUTE_MS, hour: HOUR_MS, day: 36 * HOUR_MS, month: 45 * DAY_MS };

export const bucketEnd = (bucket, start) => bucketStart(bucket, start + INTO_THE_NEXT_MS[bucket]);

/** The starts of the buckets that a range touches, and then the end of the last. */
export function bucketEdges({ since, until, bucket }) {
  const edges = [bucketStart(bucket, since)];
  while (edges.at(-1) < until) edges.push(bucketEnd(bucket, edges.at(-1)));
  return edges;
}
