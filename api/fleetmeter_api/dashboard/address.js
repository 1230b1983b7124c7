// The address bar holds all that decides what a page shows, so any view can be bookmarked or sent.

export const setting = (name) => new URLSearchParams(location.search).get(name) || undefined;

/** The current address with some settings changed. An empty value removes its setting. */
export function address(changes, kept) {
  const query = new URLSearchParams(
    [...new URLSearchParams(location.search)].filter(([name]) => !kept || kept.includes(name)),
  );
  for (const [name, value] of Object.entries(changes)) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  return `?${query}`;
}

/** Another page, with the range and the filters that pages share. */
export const pageAddress = (page, changes) =>
  address({ page, ...changes }, ["page", "since", "until", "month", "tenant", "node", "model"]);

export function go(target) {
  history.pushState(null, "", target);
  dispatchEvent(new PopStateEvent("popstate"));
}

export const change = (changes) => go(address(changes));

/** Change the address without showing the page anew. */
export const note = (changes) => history.replaceState(null, "", address(changes));

/** Follow links within the dashboard without loading it again. */
export function followLinks() {
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='?']");
    if (!link || event.button || event.metaKey || event.ctrlKey || event.shiftKey) return;
    event.preventDefault();
    scrollTo(0, 0);
    go(link.getAttribute("href"));
  });
}
