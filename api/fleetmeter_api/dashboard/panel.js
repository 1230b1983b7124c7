import { h } from "./dom.js";
import { state } from "./parts.js";

/**
 * One part of a page, which loads and fails by itself.
 *
 * Its spec has a `title`, a `note` on how to read it, a `width` in twelfths, and `show(view)`, which gives its
 * content or nothing. With nothing it says `empty`. A panel without a title has no card, and stays quiet when empty.
 * One that is seldom needed starts `hidden`, and one that can grow long `scrolls`.
 * Its `controls()` stay in place through refreshes. What is slow to work out is loaded only `once`.
 */
export class Panel {
  #spec;
  #body = h("div.body", h("div.loading"));
  #problem = h("p.problem", { role: "alert", hidden: true });
  #latest;
  #filled = false;

  constructor(spec) {
    const { title, note, width = 12, controls, hidden, scrolls } = (this.#spec = spec);
    this.#body.classList.toggle("scrolls", scrolls === true);
    const head = title && h("div.head", h("h2", title), note && h("p", note));
    const selector = `section.panel.width-${width}${title ? ".card" : ""}`;
    this.element = h(
      selector,
      { "aria-label": title, "aria-busy": "true", hidden },
      head,
      controls?.(),
      this.#problem,
      this.#body,
    );
  }

  async refresh(view) {
    if (this.#spec.once && this.#filled) return;
    this.#latest = view;
    const outcome = await this.#spec.show(view).then(
      (content) => ({ content }),
      (error) => ({ error }),
    );
    if (this.#latest !== view || (this.#filled && this.#inUse())) return;
    if (outcome.error) this.#fail(outcome.error);
    else this.#fill(outcome.content);
    this.element.ariaBusy = "false";
  }

  #fill(content) {
    const scrolled = this.#body.querySelector(".scroller")?.scrollLeft;
    const shown = content ?? (this.#spec.empty && state(...this.#spec.empty));
    this.#body.replaceChildren(...[shown].flat().filter(Boolean));
    if (scrolled) this.#body.querySelector(".scroller")?.scrollTo({ left: scrolled });
    this.element.hidden = !content && !this.#spec.title;
    this.#problem.hidden = true;
    this.#filled = true;
  }

  #fail(error) {
    // What has no status is the dashboard's own fault, and the console should have its stack.
    if (error.status === undefined) reportError(error);
    if (error.status === 403) return this.#fill(this.#spec.title && state("Not for this key", error.message));
    this.#problem.textContent = this.#filled
      ? `These figures are out of date. ${error.message}`
      : `Could not load this. ${error.message}`;
    this.#problem.hidden = false;
    if (!this.#filled) this.#body.replaceChildren();
  }

  /** A refresh must not take a tooltip, the keyboard's place or a selection from under the reader. */
  #inUse() {
    const selection = getSelection();
    const selecting = !selection.isCollapsed && this.#body.contains(selection.anchorNode);
    return selecting || this.#body.querySelector(".surface:hover, :focus-visible") !== null;
  }
}
