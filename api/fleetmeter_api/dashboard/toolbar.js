// The range and the filters above each page.

import { address, change, setting } from "./address.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { field, form, select } from "./parts.js";
import { DAY_MS, DEFAULT_SINCE, PRESETS } from "./range.js";

const localInput = (time) => d3.time.format("%Y-%m-%dT%H:%M")(time);

/** Without a view, the address holds a range that cannot be read, and only a new range can be chosen. */
export function toolbar(view) {
  const names = Object.keys(view?.filters ?? {}).filter((name) => name !== "tenant" || !view.viewer.tenant);
  return [...names.map((name) => filter(view, name)), ranges(view?.range)];
}

function ranges(range) {
  const preset = setting("until") ? undefined : (setting("since") ?? DEFAULT_SINCE);
  const custom = range && !Object.hasOwn(PRESETS, preset);
  const links = Object.entries(PRESETS).map(([since, text]) =>
    h("a", { href: address({ since, until: null, cursor: null }), "aria-current": since === preset && "true" }, text),
  );
  const summary = custom ? format.between(range) : "Custom";
  const details = h("details", h("summary", { "aria-current": custom && "true" }, summary), customRange(range));
  return h("div.ranges", { role: "group", "aria-label": "Range" }, links, details);
}

function customRange({ since, until } = { since: new Date(Date.now() - DAY_MS), until: new Date() }) {
  const input = (name, time) => h("input", { name, type: "datetime-local", required: true, value: localInput(time) });
  const apply = ({ since, until }) =>
    change({ since: new Date(since).toISOString(), until: new Date(until).toISOString(), cursor: null });
  return form(
    ".custom-range",
    apply,
    field("From", input("since", since)),
    field("To", input("until", until)),
    h("button.primary", "Apply"),
  );
}

function filter(view, name) {
  const chosen = view.filters[name];
  const onchange = ({ target }) => change({ [name]: target.value, cursor: null });
  const element = select({ name, "aria-label": format.words(name), class: chosen && "chosen", onchange }, [
    ["", `All ${name}s`],
  ]);
  const offer = (value) => element.append(h("option", { value, selected: value === chosen }, value));
  if (chosen) offer(chosen);
  view.unfiltered(name).then((rows) =>
    [...new Set(rows.map((row) => row[name]))]
      .filter((value) => value !== chosen)
      .sort()
      .forEach(offer),
  );
  return element;
}
