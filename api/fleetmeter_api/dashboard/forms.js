// Fields, forms, and saying what is wrong with them.

import { note } from "./address.js";
import { h } from "./dom.js";
import * as format from "./format.js";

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

/** Writes what is entered in a form into the address at once, so that it survives a change of filter or range. */
export function keptInAddress(element) {
  element.addEventListener("input", ({ target }) => note({ [target.name]: target.value }));
  return element;
}

/** The API begins a refusal with a parameter's name. People know it by its field's label. */
export function inPlainWords(message, scope = document) {
  return message.replace(/^([a-z_.]+): /, (_, path) => {
    const name = path.split(".").at(-1);
    const control = scope.querySelector(`[name="${name}"]`);
    return `${control?.labels?.[0]?.firstChild.textContent ?? format.words(name)}: `;
  });
}

/** A line that is hidden until `report` is given an error. */
export function problemLine() {
  const element = h("p.problem", { role: "alert", hidden: true });
  const report = (error) => {
    element.hidden = !error;
    element.textContent = error ? inPlainWords(error.message, element.parentElement) : "";
  };
  return { element, report };
}
