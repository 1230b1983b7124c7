// What all charts have: axes, a legend, and a surface on which to read values.

import { h, svg } from "../dom.js";
import { legend } from "../parts.js";
import { valueTicks } from "./scales.js";
import { showValues, zoomOnDrag } from "./surface.js";

const MARGIN = { top: 10, right: 16, bottom: 24 };
const TICK_PIXELS = 64;

/** `draw(x, y)` gives the marks, given the functions from values to pixels. There is no chart without a series. */
export function chart(series, spec) {
  if (!series.length) return null;
  const frame = h("div.frame");
  new ResizeObserver(() => frame.clientWidth && render(frame, series, spec)).observe(frame);
  return h("figure.chart", frame, !spec.bare && legend(series));
}

function render(frame, series, spec) {
  const { axis, draw, top, value, tick = value, whole, zooms } = spec;
  const yTicks = valueTicks(top, tick, { whole });
  const left = 10 + 7 * Math.max(...yTicks.map((at) => tick(at).length));
  const [width, height] = [frame.clientWidth - left - MARGIN.right, frame.clientHeight - MARGIN.top - MARGIN.bottom];
  const [first, last] = axis.domain;
  const x = (at) => (width * (at - first)) / (last - first);
  const y = (amount) => height * (1 - amount / yTicks.at(-1));

  const yAxis = yTicks.map((at) => [
    svg("line", { x2: width, y1: y(at), y2: y(at) }),
    svg("text", { x: -8, y: y(at) + 4, "text-anchor": "end" }, tick(at)),
  ]);
  const xAxis = axis
    .ticks(Math.max(2, width / TICK_PIXELS))
    .map(([at, text]) => [
      svg("line", { x1: x(at), x2: x(at), y1: height, y2: height + 4 }),
      svg("text", { x: x(at), y: height + 17, "text-anchor": "middle" }, text),
    ]);
  const plot = svg(
    "g",
    { transform: `translate(${left},${MARGIN.top})` },
    svg("g.axis.y", yAxis),
    svg("g.axis.x", xAxis),
    draw(x, y),
  );
  const surface = h("div.surface", {
    tabindex: 0,
    role: "group",
    "aria-label": "Chart. The left and right arrow keys read its values",
    style: { inset: `${MARGIN.top}px ${MARGIN.right}px ${MARGIN.bottom}px ${left}px` },
  });
  frame.replaceChildren(svg("svg", { "aria-hidden": "true" }, plot), surface);
  showValues(surface, series, { ...spec, x });
  if (zooms) zoomOnDrag(surface, (pixel) => first + (pixel / width) * (last - first));
}
