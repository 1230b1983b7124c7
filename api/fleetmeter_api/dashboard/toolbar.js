// The range or the month, and the filters, above each page.

import { address, change, setting } from "./address.js";
import { clockText, DAY_MS, fromClockText, monthAfter, monthOf } from "./calendar.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { field, form, select } from "./forms.js";
import { askedEnds, DEFAULT_SINCE, monthPeriod, PRESETS } from "./range.js";

const MONTHS_OFFERED = 36;

/** Without a view, the address holds a range or a month that cannot be read, and only a new one can be chosen. */
export function toolbar(page, view) {
  const names = Object.keys(view?.filters ?? {}).filter((name) => name !== "tenant" || !view.viewer.tenant);
  return [
    ...names.map((name) => filter(name, view.filters[name], name === page.about)),
    page.byMonth && months(view?.month),
    page.byRange && ranges(view?.range),
  ].filter(Boolean);
}

/** Offers each filter the names that have calls in the range or the month, which grow as calls come. */
export async function offerNames(element, view) {
  const period = view.period ?? monthPeriod(view.month);
  const offer = async (control) => {
    const { name } = control;
    const rows = await view.optional("usage", { ...period, by: name === "tenant" ? name : "node,model" });
    const offered = new Set([...control.options].map(({ value }) => value));
    const names = [...new Set([...offered, ...rows.map((row) => row[name])])].filter(Boolean).sort();
    if (names.every((value) => offered.has(value))) return;
    const option = (value) => h("option", { value, selected: value === view.filters[name] }, value);
    control.replaceChildren(control.options[0], ...names.map(option));
  };
  await Promise.all([...element.querySelectorAll("select.filter")].map(offer));
}

function filter(name, chosen, isSubject) {
  const onchange = ({ target }) => change({ [name]: target.value, cursor: null });
  const choices = [["", isSubject ? `Choose a ${name}` : `All ${name}s`], ...(chosen ? [[chosen, chosen]] : [])];
  const attributes = { name, "aria-label": format.words(name), class: chosen ? "filter chosen" : "filter", onchange };
  return select(attributes, choices, chosen);
}

function months(chosen) {
  const recent = Array.from({ length: MONTHS_OFFERED }, (_, back) => monthAfter(monthOf(Date.now()), -back));
  const offered = [...new Set([chosen, ...recent])].filter(Boolean).sort().reverse();
  const choices = offered.map((month) => [month, format.billingMonth(month)]);
  const onchange = ({ target }) => change({ month: target.value });
  const attributes = { name: "month", "aria-label": "Month", class: "month", onchange };
  return select(attributes, chosen ? choices : [["", "Choose a month"], ...choices], chosen);
}

function ranges(range) {
  const preset = setting("until") ? undefined : (setting("since") ?? DEFAULT_SINCE);
  const custom = range && !Object.hasOwn(PRESETS, preset);
  const links = Object.entries(PRESETS).map(([since, text]) => {
    const target = () => address({ since, until: null, cursor: null });
    // A form may have written to the address since the link was made.
    const onclick = ({ currentTarget }) => currentTarget.setAttribute("href", target());
    return h("a", { href: target(), onclick, "aria-current": since === preset && "true" }, text);
  });
  const summary = h("summary", { "aria-current": custom && "true" }, custom ? format.between(range) : "Custom");
  const onkeydown = ({ key, currentTarget }) => {
    if (key !== "Escape") return;
    currentTarget.open = false;
    summary.focus();
  };
  const details = h("details", { onkeydown }, summary, customRange());
  return h("div.ranges", { role: "group", "aria-label": "Range" }, links, details);
}

function customRange() {
  const ends = askedEnds();
  const input = (name, time) => h("input", { name, type: "datetime-local", required: true, value: clockText(time) });
  const problem = h("p.problem", { role: "alert", hidden: true }, "The range must begin before it ends.");
  const apply = (fields) => {
    const [since, until] = [fields.since, fields.until].map((text) => new Date(fromClockText(text)));
    problem.hidden = since < until;
    if (since < until) change({ since: since.toISOString(), until: until.toISOString(), cursor: null });
  };
  return form(
    ".custom-range",
    apply,
    field("From", input("since", ends.since || Date.now() - DAY_MS)),
    field("To", input("until", ends.until || Date.now())),
    problem,
    h("button.primary", "Apply"),
  );
}
