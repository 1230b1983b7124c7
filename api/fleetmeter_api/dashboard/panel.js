import { h, keepingFocus } from "./dom.js";
import { inPlainWords } from "./forms.js";
import { badge, state } from "./parts.js";

/**
 * One part of a page, which loads and fails by itself.
 *
 * Its spec has a `title`, a `note` on how to read it, a `width` in twelfths, and `show(view)`, which gives its
 * content or nothing. With nothing it says `empty`, or else hides. A panel without a title has no card.
 * One that is seldom needed starts `hidden`, and one that `needs` a route is left out for a key that may not use it.
 * Its `controls()` stay in place through refreshes. What is slow to work out is loaded only `once`.
 */
export class Panel {
  #spec;
  #body = h("div.body", h("div.loading"));
  #problem = h("p.problem", { role: "alert", hidden: true });
  #pause = h("span.paused", { hidden: true }, badge("Paused while you read", "warn"));
  #filled = false;

  constructor(spec) {
    const { title, note, width = 12, controls, hidden } = (this.#spec = spec);
    const head = title && h("div.head", h("h2", title), note && h("p", note));
    const selector = `section.panel.width-${width}${title ? ".card" : ""}`;
    const attributes = { "aria-label": title, "aria-busy": "true", hidden };
    this.element = h(selector, attributes, head, this.#pause, controls?.(), this.#problem, this.#body);
  }

  get hasFailed() {
    return !this.#problem.hidden;
  }

  get isPaused() {
    return !this.#pause.hidden;
  }

  async refresh(view) {
    if (this.#spec.once && this.#filled) return;
    const outcome = await this.#spec.show(view).then(
      (content) => ({ content }),
      (error) => ({ error }),
    );
    this.#pause.hidden = !(this.#filled && !outcome.error && this.#isBeingRead());
    if (outcome.error) this.#fail(outcome.error);
    else if (!this.isPaused) this.#fill(outcome.content);
    this.element.ariaBusy = "false";
  }

  #fill(content) {
    const scrolled = this.#body.querySelector(".scroller")?.scrollLeft;
    const shown = content ?? (this.#spec.empty && state(...this.#spec.empty));
    keepingFocus(this.#body, () => this.#body.replaceChildren(...[shown].flat().filter(Boolean)));
    if (scrolled) this.#body.querySelector(".scroller")?.scrollTo({ left: scrolled });
    this.element.hidden = !shown;
    this.#problem.hidden = true;
    this.#filled = true;
  }

  #fail(error) {
    // What has no status is the dashboard's own fault, and the console should have its stack.
    if (error.status === undefined) reportError(error);
    const lead = this.#filled ? "These figures are out of date." : "Could not load this.";
    this.#problem.textContent = `${lead} ${inPlainWords(error.message)}`;
    this.#problem.hidden = this.element.hidden = false;
    if (!this.#filled) this.#body.replaceChildren();
  }

  /** A refresh must not take a chart's values or a selection from under the reader. */
  #isBeingRead() {
    const selection = getSelection();
    const selecting = !selection.isCollapsed && this.#body.contains(selection.anchorNode);
    return selecting || this.#body.querySelector(".tooltip:not([hidden])") !== null;
  }
}
