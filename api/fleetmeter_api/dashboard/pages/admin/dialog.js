// A change to the books, asked for in a dialog. The dialog is outside the panels, so no refresh disturbs it.

import { send } from "../../api.js";
import { h } from "../../dom.js";
import { field, form, problemLine, select } from "../../forms.js";

export const input = (name, text, attributes) => field(text, h("input", { name, autocomplete: "off", ...attributes }));
export const amount = (name, text, attributes) =>
  input(name, text, { type: "number", min: 0, step: "any", ...attributes });
export const choice = (name, text, choices, chosen) => field(text, select({ name }, Object.entries(choices), chosen));

/**
 * A button that opens a dialog. `request(fields)` gives the method, the route and the body, from the fields that were
 * filled in. `outcome(answer)` gives what to show afterwards; with nothing to show, the dialog closes.
 */
export const changeButton = (name, describe, selector = "") =>
  h(`button${selector}`, { type: "button", onclick: () => openDialog({ action: name, ...describe() }) }, name);

export function openDialog({ title, action, intro, fields = [], request, outcome }) {
  const problem = problemLine();
  const close = (text, selector = "") =>
    h(`button${selector}`, { type: "button", onclick: () => dialog.close() }, text);
  const confirm = h("button.primary", action);
  // If an answer is lost and the button is pressed again, the change is still made only once.
  const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };

  async function submit(entered) {
    const filled = Object.entries(entered)
      .map(([name, value]) => [name, value.trim()])
      .filter(([, value]) => value);
    problem.report(null);
    confirm.disabled = true;
    try {
      const answer = await send(...request(Object.fromEntries(filled)), headers);
      const shown = [outcome?.(answer) ?? []].flat().filter(Boolean);
      dispatchEvent(new Event("bookschange"));
      if (!shown.length) return dialog.close();
      const done = close("Done", ".primary");
      content.replaceWith(h("div.outcome", { role: "status" }, shown, h("div.actions", done)));
      done.focus();
    } catch (error) {
      if (error.status === undefined) throw error;
      problem.report(error);
    } finally {
      confirm.disabled = false;
      if (confirm.isConnected) confirm.focus();
    }
  }

  const reason = input("reason", "Reason, for the audit trail");
  const content = form(
    "",
    submit,
    intro && h("div.intro", intro),
    fields,
    reason,
    problem.element,
    h("div.actions", close("Cancel"), confirm),
  );
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, h("h2", title), content);
  document.body.append(dialog);
  dialog.showModal();
}
