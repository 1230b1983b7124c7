// Charts, drawn by D3. A series is { name, color, points: Map of x to y }.

import { change } from "./address.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { legend, swatch } from "./parts.js";
import { HOUR_MS } from "./range.js";

const MARGIN = { top: 10, right: 12, bottom: 24 };
const TOOLTIP_ROWS_MAX = 10;
const ZOOM_PIXELS_MIN = 8;

const ascending = (a, b) => a - b;
const xsOf = (series) => [...new Set(series.flatMap(({ points }) => [...points.keys()]))].sort(ascending);
const highest = (series) => d3.max(series, ({ points }) => d3.max([...points.values()]));
const valuesAt = (series, at) =>
  series.map((one) => ({ ...one, value: one.points.get(at) })).filter(({ value }) => value != null);
const timeTick = (time) => (d3.time.day.floor(time) < time ? format.clock(time) : format.day(time));

function timeAxis({ since, until, bucket }) {
  const interval = d3.time[bucket];
  const end = (at) => +interval.offset(new Date(at), 1);
  const middle = (at) => (at + end(at)) / 2;
  const wide = bucket === "day" || bucket === "month";
  return {
    scale: d3.time.scale().domain([interval.floor(since), interval.ceil(until)]),
    ticks(scale, count) {
      // A day or a month is named under its middle, and a time of day where it falls.
      if (wide) return interval.range(...scale.domain()).map((start) => new Date(middle(+start)));
      // D3's own steps of several days start anew with each month.
      if (until - since > count * 16 * HOUR_MS) return d3.time.day.range(...scale.domain());
      return scale.ticks(count).filter((time) => +interval.floor(time) === +time);
    },
    tick: { day: format.day, month: format.shortMonth }[bucket] ?? timeTick,
    label: { day: format.weekday, month: format.month }[bucket] ?? format.minute,
    middle,
    end,
    zooms: true,
  };
}

/** Stacked bars, one for each bucket of the range. */
export function barChart(series, { range, ...figures }) {
  const axis = timeAxis(range);
  const totalAt = (at) => d3.sum(series, ({ points }) => points.get(at));
  const draw = (plot, x, y) => {
    const stacked = new Map();
    for (const { color, points } of series) {
      const bars = [...points].map(([at, value]) => {
        const [left, right, below] = [x(at), x(axis.end(at)), stacked.get(at) ?? 0];
        const gap = right - left < 3 ? 0 : (right - left) * (right - left < 12 ? 0.08 : 0.16);
        stacked.set(at, below + value);
        return `M${left + gap},${y(below)}V${y(below + value)}H${right - gap}V${y(below)}Z`;
      });
      plot.append("path").attr("d", bars.join("")).style("fill", color);
    }
  };
  return chart(series, { axis, draw, top: d3.max(xsOf(series), totalAt), totalAt, ...figures });
}

/** Lines over time. They fade across buckets that measured nothing. */
export function lineChart(series, { range, ...figures }) {
  const axis = timeAxis(range);
  return chart(series, { axis, draw: lines(series, axis, { dotted: false }), top: highest(series), ...figures });
}

/** Lines over a count, such as the calls that run at once. */
export function curveChart(series, { label, ...figures }) {
  const axis = {
    scale: d3.scale.linear().domain([0.5, xsOf(series).at(-1) + 0.5]),
    ticks: (scale, count) => scale.ticks(count * 2).filter(Number.isInteger),
    tick: format.count,
    label,
    middle: (at) => at,
    end: () => Infinity,
  };
  return chart(series, { axis, draw: lines(series, axis, { dotted: true }), top: highest(series), ...figures });
}

/** A level that holds until its next change, over marks where something happened. */
export function stepChart(level, marks, { range, ...figures }) {
  const axis = timeAxis(range);
  const changes = [...level.points].sort(([a], [b]) => a - b);
  const levelAt = (at) => changes.findLast(([changedAt]) => changedAt <= at)?.[1];
  const draw = (plot, x, y) => {
    for (const [row, { color, points }] of marks.entries()) {
      const mark = (at) => `M${x(at)},${y(0) - 4 - 8 * row}H${Math.max(x(axis.end(at)), x(at) + 2)}`;
      plot
        .append("path")
        .attr({ class: "marks", d: [...points.keys()].map(mark).join("") })
        .style("stroke", color);
    }
    const corners = [...changes, [+range.until, changes.at(-1)[1]]].map(([at, value]) => [
      Math.max(0, x(at)),
      y(value),
    ]);
    plot
      .append("path")
      .attr({ class: "line", d: d3.svg.line().interpolate("step-after")(corners) })
      .style("stroke", level.color);
  };
  // The tooltip goes by buckets, and shows the lowest level in each.
  const buckets = d3.time[range.bucket].range(d3.time[range.bucket].floor(range.since), range.until).map(Number);
  const within = Map.groupBy(changes, ([at]) => +d3.time[range.bucket].floor(new Date(at)));
  const lowest = buckets.map((at) => [at, d3.min([levelAt(at), ...(within.get(at) ?? []).map(([, value]) => value)])]);
  return chart([{ ...level, tooltipName: `${level.name}, at its lowest`, points: new Map(lowest) }, ...marks], {
    axis,
    draw,
    top: highest([level]),
    ...figures,
  });
}

function lines(series, axis, { dotted }) {
  return (plot, x, y) => {
    for (const { color, points } of series.toReversed()) {
      const runs = [];
      let previous;
      for (const at of [...points.keys()].sort(ascending)) {
        if (previous === undefined || at > axis.end(previous)) runs.push([]);
        runs.at(-1).push([x(axis.middle(at)), y(points.get(at))]);
        previous = at;
      }
      plot
        .append("path")
        .attr({ class: "bridge", d: d3.svg.line()(runs.flat()) })
        .style("stroke", color);
      plot
        .append("path")
        .attr({ class: "line", d: runs.map(d3.svg.line()).join("") })
        .style("stroke", color);
      for (const [cx, cy] of runs.filter((run) => dotted || run.length === 1).flat()) {
        plot
          .append("circle")
          .attr({ cx, cy, r: dotted ? 3 : 1.5 })
          .style("fill", color);
      }
    }
  };
}

/** The axes, the tooltip and, unless `bare`, the legend around what `draw` draws. There is no chart without a series. */
function chart(series, spec) {
  if (!series.length) return null;
  const frame = h("div.frame", { role: "img", "aria-label": `Chart of ${series.map(({ name }) => name).join(", ")}` });
  new ResizeObserver(() => frame.clientWidth && render(frame, series, spec)).observe(frame);
  return h("figure.chart", frame, !spec.bare && legend(series));
}

function render(frame, series, spec) {
  const { axis, draw, top, value, tick = value, whole = false } = spec;
  const y = d3.scale
    .linear()
    .domain([0, top || 1])
    .nice(4);
  const yTicks = y.ticks(4).filter((at) => !whole || Number.isInteger(at));
  const left = 10 + 7 * d3.max(yTicks, (at) => tick(at).length);
  const [width, height] = [frame.clientWidth - left - MARGIN.right, frame.clientHeight - MARGIN.top - MARGIN.bottom];
  const x = axis.scale.range([0, width]);
  y.range([height, 0]);
  const xTicks = axis.ticks(x, Math.max(2, Math.floor(width / 90)));
  const every = Math.ceil(xTicks.length / (width / 52));

  frame.replaceChildren();
  const plot = d3.select(frame).append("svg").append("g").attr("transform", `translate(${left},${MARGIN.top})`);
  const yAxis = d3.svg
    .axis()
    .scale(y)
    .orient("left")
    .tickValues(yTicks)
    .tickFormat(tick)
    .innerTickSize(-width)
    .tickPadding(8);
  const xAxis = d3.svg
    .axis()
    .scale(x)
    .tickValues(xTicks.filter((_, index) => index % every === 0))
    .tickFormat(axis.tick)
    .innerTickSize(4)
    .tickPadding(5);
  plot.append("g").attr("class", "axis").call(yAxis);
  plot
    .append("g")
    .attr({ class: "axis", transform: `translate(0,${height})` })
    .call(xAxis);
  draw(plot, x, y);

  const surface = h("div.surface", {
    style: { inset: `${MARGIN.top}px ${MARGIN.right}px ${MARGIN.bottom}px ${left}px` },
  });
  frame.append(surface);
  showValuesOnHover(surface, series, spec);
  if (axis.zooms) zoomOnDrag(surface, x);
}

function showValuesOnHover(surface, series, { axis, value, totalAt }) {
  const [cursor, tooltip] = [h("div.cursor", { hidden: true }), h("div.tooltip", { hidden: true })];
  const xs = xsOf(series);
  const pixel = (at) => axis.scale(axis.middle(at));
  const line = (...cells) => h("div", cells);
  const show = ({ offsetX }) => {
    const at = xs.reduce((best, at) => (Math.abs(pixel(at) - offsetX) < Math.abs(pixel(best) - offsetX) ? at : best));
    const values = valuesAt(series, at).slice(0, TOOLTIP_ROWS_MAX);
    tooltip.replaceChildren(
      h("strong", axis.label(at)),
      ...values.map((one) => line(swatch(one.color), h("span", one.tooltipName ?? one.name), h("b", value(one.value)))),
      ...(totalAt && values.length > 1 ? [h("div.total", h("span", "Total"), h("b", value(totalAt(at))))] : []),
    );
    cursor.hidden = tooltip.hidden = false;
    cursor.style.left = `${pixel(at)}px`;
    const beside = pixel(at) > surface.clientWidth / 2 ? pixel(at) - tooltip.offsetWidth - 12 : pixel(at) + 12;
    tooltip.style.left = `${Math.max(-surface.offsetLeft, Math.min(beside, surface.clientWidth - tooltip.offsetWidth))}px`;
  };
  surface.append(cursor, tooltip);
  surface.addEventListener("pointermove", show);
  surface.addEventListener("pointerdown", show);
  surface.addEventListener("pointerleave", () => (cursor.hidden = tooltip.hidden = true));
}

function zoomOnDrag(surface, x) {
  const band = h("div.band", { hidden: true });
  let start;
  const edges = ({ offsetX }) => [start, Math.max(0, Math.min(offsetX, surface.clientWidth))].sort(ascending);
  surface.append(band);
  surface.addEventListener("pointerdown", (event) => {
    // A finger that drags means to scroll.
    if (event.pointerType !== "mouse" || event.button) return;
    surface.setPointerCapture(event.pointerId);
    start = event.offsetX;
  });
  surface.addEventListener("pointermove", (event) => {
    if (start === undefined) return;
    const [left, right] = edges(event);
    Object.assign(band.style, { left: `${left}px`, width: `${right - left}px` });
    band.hidden = false;
  });
  surface.addEventListener("pointerup", (event) => {
    const [left, right] = edges(event);
    [start, band.hidden] = [undefined, true];
    if (!(right - left >= ZOOM_PIXELS_MIN)) return;
    const [since, until] = [d3.time.minute.floor(x.invert(left)), d3.time.minute.ceil(x.invert(right))];
    change({ since: since.toISOString(), until: until.toISOString() });
  });
}
