/**
 * Make an element: `h("td.number", { title: "Exact" }, "12")`.
 * A string child becomes a text node, so nothing that a user wrote is ever read as markup.
 */
export const h = (selector, ...children) => make("http://www.w3.org/1999/xhtml", selector, children);
export const svg = (selector, ...children) => make("http://www.w3.org/2000/svg", selector, children);

function make(namespace, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(namespace, tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    // The Content-Security-Policy forbids the style attribute, but not the style object.
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const byId = (id) => document.getElementById(id);

/** Runs `replace`, which makes some of `scope` anew, and gives the keyboard's place to the new element of that name. */
export function keepingFocus(scope, replace) {
  const focused = document.activeElement;
  const nameOf = (element) =>
    element.name || element.ariaLabel || (element.matches(".scroller") ? "table" : element.textContent);
  const alike = () => [...scope.querySelectorAll(focused.tagName)].filter((it) => nameOf(it) === nameOf(focused));
  const place = scope.contains(focused) ? alike().indexOf(focused) : -1;
  replace();
  if (place < 0 || focused.isConnected) return;
  const successor = alike()[place];
  successor?.focus({ preventScroll: true });
  if (focused.selectionStart != null) successor?.setSelectionRange(focused.selectionStart, focused.selectionEnd);
}
