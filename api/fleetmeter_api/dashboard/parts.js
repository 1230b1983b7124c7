// The small pieces that pages are made of.

import { h } from "./dom.js";
import * as format from "./format.js";
import { GREY } from "./series.js";

export const swatch = (color) => h("i.swatch", { style: { background: color } });

/** A name that a user chose, which may be of any length. It wraps, since two that were cut might look alike. */
export const label = (text, href) => h(href ? "a.name" : "span.name", { href }, text);

export const named = (color, ...content) => h("span.named", swatch(color), content);

/** A cell's main figure, with a quieter line below it. */
export const pair = (main, detail) => [h("div", main), h("div.detail", detail)];

/** The tone is good, warn, bad or quiet. */
export const badge = (text, tone) => h(`span.badge.${tone}`, text);

/** Several grey series get one entry, which bears none of their names. */
export function legend(series) {
  const grey = series.filter(({ color }) => color === GREY).length;
  const listed = series.filter(({ color }) => color !== GREY || grey === 1);
  const entries = listed.map(({ name, color }) => named(color, label(name)));
  return h("figcaption.legend", entries, grey > 1 && named(GREY, format.plural(grey, "other")));
}

/** A bar of parts, each { share, color }. */
export const meter = (...parts) =>
  h(
    "span.meter",
    parts.map(({ share, color }) =>
      h("i", { style: { width: `${100 * Math.min(share || 0, 1)}%`, background: color } }),
    ),
  );

/** Headline figures, each [name, figure, detail]. */
export const tiles = (...figures) =>
  h(
    "dl.tiles",
    figures
      .filter(Boolean)
      .map(([name, figure, detail]) => h("div", h("dt", name), h("dd", figure), h("dd.detail", detail))),
  );

/** Names and their values. Those without a value are left out. */
export const facts = (entries) =>
  h(
    "dl.facts",
    Object.entries(entries)
      .filter(([, value]) => value != null)
      .map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

/** A meter with words beside it. */
export const gauge = (share, color, text) => h("span.gauge", meter({ share, color }), text);

/** Backticks mark a command. */
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

/** Text that may take several lines in a table. */
export const prose = (content) => h("span.prose", content);

/** What a panel says in place of its content. */
export const state = (headline, advice = "") => h("div.state", h("strong", headline), h("p", withCode(advice)));
