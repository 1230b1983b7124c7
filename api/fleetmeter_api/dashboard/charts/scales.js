// Where values go on a chart, and which of them an axis names.

import { bucketEdges, clockText } from "../calendar.js";
import * as format from "../format.js";

// In buckets. The short ones divide an hour or a day, so that their ticks fall on round times.
const TICK_STEPS = { minute: [1, 2, 5, 10, 15, 30, 60, 120], hour: [1, 2, 3, 6, 12, 24] };

/** Round values from zero to at least `top`, none of which reads like another. */
export function valueTicks(top, text, { whole = false } = {}) {
  const rough = (top || 1) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  for (const step of [1, 2, 5, 10, 20, 50, 100].map((factor) => factor * power)) {
    if (step < rough || (whole && step < 1)) continue;
    const count = Math.ceil((top || 1) / step - 1e-9) + 1;
    const ticks = Array.from({ length: count }, (_, index) => +(index * step).toPrecision(12));
    if (new Set(ticks.map(text)).size === count) return ticks;
  }
  return [0, 1];
}

const thinned = (ticks, countMax) => ticks.filter((_, index) => index % Math.ceil(ticks.length / countMax) === 0);

/** An axis has a `domain`, `ticks` as [place, text] pairs, and for each bucket's start its `middle`, `end` and `label`. */
export function timeAxis(range) {
  const { bucket } = range;
  const edges = bucketEdges(range);
  const starts = edges.slice(0, -1);
  const ends = new Map(starts.map((start, index) => [start, edges[index + 1]]));
  const middle = (at) => (at + ends.get(at)) / 2;
  function ticks(countMax) {
    // A day or a month is named under its middle, and a time of day where it falls.
    const name = { day: format.day, month: format.shortMonth }[bucket];
    if (name) return thinned(starts, countMax).map((at) => [middle(at), name(at)]);
    // Over several days, only midnights are named.
    const steps = bucket === "hour" && starts.length > 36 ? [24] : TICK_STEPS[bucket];
    const stepMinutes =
      (steps.find((step) => starts.length / step <= countMax) ?? steps.at(-1)) * (bucket === "hour" ? 60 : 1);
    const round = thinned(
      starts.filter((at) => minuteOfDay(at) % stepMinutes === 0),
      countMax,
    );
    const texts = round.map((at) => (minuteOfDay(at) ? format.clock(at) : format.day(at)));
    return round.map((at, index) => [at, texts[index]]).filter(([, text], index) => texts.indexOf(text) === index);
  }
  return {
    domain: [edges[0], edges.at(-1)],
    starts,
    ticks,
    middle,
    end: (at) => ends.get(at),
    label: { day: format.weekday, month: format.month }[bucket] ?? format.minute,
  };
}

function minuteOfDay(time) {
  const [hours, minutes] = clockText(time).slice(11).split(":");
  return hours * 60 + +minutes;
}

export function countAxis(highest, label) {
  const counts = Array.from({ length: highest }, (_, index) => index + 1);
  return {
    domain: [0.5, highest + 0.5],
    ticks: (countMax) => thinned(counts, countMax * 2).map((count) => [count, format.count(count)]),
    middle: (at) => at,
    end: () => Infinity,
    label,
  };
}
