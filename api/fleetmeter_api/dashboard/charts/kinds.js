// Bars, lines and steps. A series is { name, color, points: Map of x to y }.

import { svg } from "../dom.js";
import { sum } from "../series.js";
import { chart } from "./frame.js";
import { countAxis, timeAxis } from "./scales.js";
import { ascending, xsOf } from "./surface.js";

const highest = (series) => Math.max(...series.map(({ points }) => Math.max(...points.values())));
const through = (points) => `M${points.join("L")}`;

/** Stacked bars, one for each bucket of the range. */
export function barChart(series, { range, ...figures }) {
  const axis = timeAxis(range);
  const totalAt = (at) => sum(series, ({ points }) => points.get(at));
  const draw = (x, y) => {
    const stacked = new Map();
    return series.map(({ color, points }) => {
      const bars = [...points].map(([at, value]) => {
        const [left, right, below] = [x(at), x(axis.end(at)), stacked.get(at) ?? 0];
        const gap = right - left < 3 ? 0 : (right - left) * (right - left < 12 ? 0.08 : 0.16);
        stacked.set(at, below + value);
        return `M${left + gap},${y(below)}V${y(below + value)}H${right - gap}V${y(below)}Z`;
      });
      return svg("path", { d: bars.join(""), style: { fill: color } });
    });
  };
  return chart(series, { axis, draw, top: Math.max(...xsOf(series).map(totalAt)), totalAt, zooms: true, ...figures });
}

/** Lines over time. They fade across buckets that measured nothing. */
export function lineChart(series, { range, ...figures }) {
  const axis = timeAxis(range);
  return chart(series, { axis, draw: lines(series, axis, false), top: highest(series), zooms: true, ...figures });
}

/** Lines over a count, such as the calls that run at once. */
export function curveChart(series, { label, ...figures }) {
  const axis = countAxis(xsOf(series).at(-1), label);
  return chart(series, { axis, draw: lines(series, axis, true), top: highest(series), ...figures });
}

/** A level that holds until its next change, over marks where something happened. */
export function stepChart(level, marks, { range, ...figures }) {
  const axis = timeAxis(range);
  const changes = [...level.points].sort(([a], [b]) => a - b);
  const draw = (x, y) => {
    const [start, ...steps] = changes.map(([at, value]) => [Math.max(0, x(at)), y(value)]);
    const d = `M${start}${steps.map(([across, up]) => `H${across}V${up}`).join("")}H${x(+range.until)}`;
    const marked = marks.map(({ color, points }, row) => {
      const mark = (at) => `M${x(at)},${y(0) - 4 - 8 * row}H${Math.max(x(axis.end(at)), x(at) + 2)}`;
      return svg("path.marks", { d: [...points.keys()].map(mark).join(""), style: { stroke: color } });
    });
    return [marked, svg("path.line", { d, style: { stroke: level.color } })];
  };
  // The tooltip goes by buckets, and shows the lowest level in each.
  const lowest = axis.starts.map((start) => {
    const first = Math.max(
      0,
      changes.findLastIndex(([at]) => at <= start),
    );
    const held = changes.slice(first, changes.findLastIndex(([at]) => at < axis.end(start)) + 1);
    return [start, held.reduce((least, [, value]) => Math.min(least, value), Infinity)];
  });
  const series = [{ ...level, tooltipName: `${level.name}, at its lowest`, points: new Map(lowest) }, ...marks];
  const top = changes.reduce((most, [, value]) => Math.max(most, value), 0);
  return chart(series, { axis, draw, top, zooms: true, ...figures });
}

function lines(series, axis, dotted) {
  return (x, y) =>
    series.toReversed().map(({ color, points }) => {
      const runs = [];
      let previous;
      for (const at of [...points.keys()].sort(ascending)) {
        if (previous === undefined || at > axis.end(previous)) runs.push([]);
        runs.at(-1).push([x(axis.middle(at)), y(points.get(at))]);
        previous = at;
      }
      const dots = runs.filter((run) => dotted || run.length === 1).flat();
      return [
        svg("path.bridge", { d: through(runs.flat()), style: { stroke: color } }),
        svg("path.line", { d: runs.map(through).join(""), style: { stroke: color } }),
        dots.map(([cx, cy]) => svg("circle", { cx, cy, r: dotted ? 3 : 2, style: { fill: color } })),
      ];
    });
}
