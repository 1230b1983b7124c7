// The small pieces that pages are made of.

import { h } from "./dom.js";

const LEGEND_NAMES_MAX = 9;

export const swatch = (color) => h("i.swatch", { style: { background: color } });

/** A name that a user chose, which may be of any length. */
export const label = (text, href) => h(href ? "a.name" : "span.name", { title: text, href }, text);

export const named = (color, ...content) => h("span.named", swatch(color), content);

/** A cell's main figure, with a quieter line below it. */
export const pair = (main, detail) => [h("div", main), h("div.detail", detail)];

/** The tone is good, warn, bad or quiet. */
export const badge = (text, tone) => h(`span.badge.${tone}`, text);

export function legend(series) {
  const more = series.length - LEGEND_NAMES_MAX;
  const names = series.slice(0, LEGEND_NAMES_MAX).map(({ name, color }) => named(color, label(name)));
  return h("figcaption.legend", names, more > 0 && h("span", `and ${more} more`));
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

export const text = (head, cell) => ({ head, cell, selector: "" });
export const number = (head, cell) => ({ head, cell, selector: ".number" });

/** There is no table without rows. On a phone each row becomes a card, and `data-head` names its cells. */
export function table(rows, columns, rowAttributes = () => ({})) {
  if (!rows.length) return null;
  const shown = columns.filter(Boolean);
  const line = (row) =>
    h(
      "tr",
      rowAttributes(row),
      shown.map(({ head, cell, selector }) =>
        h(`td${selector}`, { "data-head": typeof head === "string" ? head : "" }, cell(row)),
      ),
    );
  const heads = shown.map(({ head, selector }) => h(`th${selector}`, { scope: "col" }, head));
  return h("div.scroller", h("table", h("thead", h("tr", heads)), h("tbody", rows.map(line))));
}

/** What a panel says in place of its content. Backticks mark a command. */
export const state = (headline, advice = "") =>
  h(
    "div.state",
    h("strong", headline),
    h(
      "p",
      advice.split("`").map((part, index) => (index % 2 ? h("code", part) : part)),
    ),
  );

export const field = (name, control) => h("label.field", h("span", name), control);

/** Choices are [value, text] pairs. */
export const select = (attributes, choices, chosen) =>
  h(
    "select",
    attributes,
    choices.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );

/** A form that hands its fields to `submit` as an object. */
export const form = (selector, submit, ...content) =>
  h(
    `form${selector}`,
    {
      onsubmit(event) {
        event.preventDefault();
        submit(Object.fromEntries(new FormData(event.target, event.submitter)));
      },
    },
    content,
  );
