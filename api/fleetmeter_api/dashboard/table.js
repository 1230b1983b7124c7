// Tables that sort, and that stay quick with thousands of rows by showing a page of them.

import { h, keepingFocus } from "./dom.js";
import * as format from "./format.js";
import { label } from "./parts.js";

const ROWS_PER_PAGE = 20;
const { compare } = new Intl.Collator("en", { numeric: true });

// How the reader has arranged each table of the open page, by its heads. It outlives refreshes.
const arrangements = new Map();
export const forgetArrangements = () => arrangements.clear();

/** `value` is a field's name or a function of the row, and is what the column sorts by. `show` gets it and the row. */
function column(head, value, show, selector) {
  const read = typeof value === "string" ? (row) => row[value] : value;
  return { head, read, cell: (row) => show(read(row), row), selector };
}
const nameOrDash = (name) => (name == null ? format.NOT_MEASURED : label(name));
export const text = (head, value, show = nameOrDash) => column(head, value, show, "");
export const number = (head, value, show = format.count) => column(head, value, show, ".number");
/** For buttons and pictures, which do not sort. */
export const extra = (head, cell, selector = "") => ({ head, cell, selector });

/**
 * There is no table without rows. On a phone each row becomes a card, and `data-head` names its cells.
 * `total` has a cell for some of the heads. A `fixed` table is shown whole, in the order given.
 */
export function table(rows, givenColumns, { total, fixed = false, rowAttributes = () => ({}) } = {}) {
  if (!rows.length) return null;
  const columns = givenColumns.filter(Boolean);
  const id = columns.map(({ head }) => head).join();
  if (!arrangements.has(id)) arrangements.set(id, { page: 0, find: "" });
  const arrangement = arrangements.get(id);
  const isLong = !fixed && rows.length > ROWS_PER_PAGE;
  const [scroller, pager] = [h("div.scroller", { tabindex: 0 }), h("div.pager")];

  const cellOf = ({ head, selector }, content) => h(`td${selector}`, { "data-head": head }, content);
  const line = (row) =>
    h(
      "tr",
      rowAttributes(row),
      columns.map((column) => cellOf(column, column.cell(row))),
    );

  function rearrange(changes) {
    Object.assign(arrangement, { page: 0 }, changes);
    keepingFocus(whole, draw);
  }
  function heading({ head, selector, read }) {
    const order = arrangement.head === head ? arrangement.order : undefined;
    // Names start from A, and figures from the largest.
    const next = order === "descending" || (!order && !selector) ? "ascending" : "descending";
    const button = h("button", { type: "button", onclick: () => rearrange({ head, order: next }) }, head);
    return h(`th${selector}`, { scope: "col", "aria-sort": order }, read && !fixed ? button : h("span", head));
  }
  function draw() {
    const found = arranged(rows, columns, isLong ? arrangement : { ...arrangement, find: "" });
    const lastPage = Math.max(0, Math.ceil(found.length / ROWS_PER_PAGE) - 1);
    const page = Math.min(arrangement.page, lastPage);
    const shown = isLong ? found.slice(page * ROWS_PER_PAGE, (page + 1) * ROWS_PER_PAGE) : found;
    const foot =
      total &&
      h(
        "tfoot",
        h(
          "tr",
          columns.map((column) => cellOf(column, total[column.head])),
        ),
      );
    scroller.replaceChildren(h("table", h("thead", h("tr", columns.map(heading))), h("tbody", shown.map(line)), foot));
    const turn = (name, to) =>
      h("button", { "aria-disabled": String(to === page), onclick: () => rearrange({ page: to }) }, name);
    const [first, last] = [page * ROWS_PER_PAGE + 1, page * ROWS_PER_PAGE + shown.length].map(format.count);
    pager.replaceChildren(
      h("span.fine", found.length ? `${first} to ${last} of ${format.count(found.length)}` : "No row has that"),
      turn("Previous", Math.max(page - 1, 0)),
      turn("Next", Math.min(page + 1, lastPage)),
    );
  }

  const finder = h("input", {
    type: "search",
    "aria-label": "Find in this table",
    placeholder: "Find in this table",
    value: arrangement.find,
    oninput: ({ target }) => rearrange({ find: target.value }),
  });
  const whole = h("div.table", isLong && h("div.spread", finder, pager), scroller);
  draw();
  return whole;
}

function arranged(rows, columns, { find, head, order }) {
  const searched = columns.filter(({ read, selector }) => read && !selector);
  const wanted = find.trim().toLowerCase();
  const has = (row) => searched.some(({ read }) => `${read(row) ?? ""}`.toLowerCase().includes(wanted));
  const found = wanted ? rows.filter(has) : rows;
  const by = columns.find((column) => column.head === head);
  if (!by) return found;
  const sign = order === "ascending" ? 1 : -1;
  const difference = by.selector ? (a, b) => a - b : compare;
  // What was not measured comes last either way.
  const inOrder = ([a], [b]) => (a == null || b == null ? (a == null) - (b == null) : sign * difference(a, b));
  return found
    .map((row) => [by.read(row), row])
    .sort(inOrder)
    .map(([, row]) => row);
}
