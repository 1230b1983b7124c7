// Reading a chart by mouse, finger or keyboard, and narrowing its range.

import { change } from "../address.js";
import { MINUTE_MS } from "../calendar.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { swatch } from "../parts.js";
import { GREY } from "../series.js";

const ZOOM_PIXELS_MIN = 8;

export const ascending = (a, b) => a - b;
export const xsOf = (series) => [...new Set(series.flatMap(({ points }) => [...points.keys()]))].sort(ascending);

/** Several grey lines cannot be told apart, so they get one row with their least and greatest value. */
function valueRows(series, at, { value, totalAt }) {
  const row = (color, name, text) => h("div", swatch(color), h("span", name), h("b", text));
  const present = series.filter(({ points }) => points.get(at) != null);
  const grey = present.filter(({ color }) => color === GREY).map(({ points }) => points.get(at));
  const named = present.filter(({ color }) => color !== GREY || grey.length === 1);
  return [
    named.map((one) => row(one.color, one.tooltipName ?? one.name, value(one.points.get(at)))),
    grey.length > 1 &&
      row(GREY, format.plural(grey.length, "other"), `${value(Math.min(...grey))} to ${value(Math.max(...grey))}`),
    totalAt && present.length > 1 && h("div.total", h("span", "Total"), h("b", value(totalAt(at)))),
  ];
}

export function showValues(surface, series, spec) {
  const { axis, x } = spec;
  const [cursor, tooltip] = [h("div.cursor", { hidden: true }), h("div.tooltip", { hidden: true, role: "status" })];
  const xs = xsOf(series);
  const pixels = xs.map((at) => x(axis.middle(at)));
  let shown = xs.length - 1;

  function show(index) {
    shown = Math.max(0, Math.min(index, xs.length - 1));
    const pixel = pixels[shown];
    tooltip.replaceChildren(h("section", h("strong", axis.label(xs[shown])), valueRows(series, xs[shown], spec)));
    cursor.hidden = tooltip.hidden = false;
    cursor.style.left = `${pixel}px`;
    const beside = pixel > surface.clientWidth / 2 ? pixel - tooltip.offsetWidth - 12 : pixel + 12;
    tooltip.style.left = `${Math.max(-surface.offsetLeft, Math.min(beside, surface.clientWidth - tooltip.offsetWidth))}px`;
  }
  function point({ offsetX }) {
    const distances = pixels.map((pixel) => Math.abs(pixel - offsetX));
    show(distances.indexOf(Math.min(...distances)));
  }
  const hide = () => (cursor.hidden = tooltip.hidden = true);

  surface.append(cursor, tooltip);
  surface.addEventListener("pointermove", point);
  surface.addEventListener("pointerdown", point);
  // A finger leaves as soon as it is lifted, so its values stay until a tap elsewhere takes the focus.
  surface.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && hide());
  surface.addEventListener("pointercancel", hide);
  surface.addEventListener("focus", () => surface.matches(":focus-visible") && show(shown));
  surface.addEventListener("blur", hide);
  surface.addEventListener("keydown", (event) => {
    const index = { ArrowLeft: shown - 1, ArrowRight: shown + 1, Home: 0, End: xs.length }[event.key];
    if (event.key === "Escape") hide();
    if (index === undefined) return;
    event.preventDefault();
    show(index);
  });
}

export function zoomOnDrag(surface, timeAt) {
  const band = h("div.band", { hidden: true });
  let start;
  const edges = ({ offsetX }) => [start, Math.max(0, Math.min(offsetX, surface.clientWidth))].sort(ascending);
  const minute = (round, pixel) => new Date(round(timeAt(pixel) / MINUTE_MS) * MINUTE_MS).toISOString();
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
    if (right - left >= ZOOM_PIXELS_MIN) change({ since: minute(Math.floor, left), until: minute(Math.ceil, right) });
  });
}
