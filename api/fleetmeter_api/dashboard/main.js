// The shell: which page is open, the key, and refreshing.

import { followLinks, pageAddress, setting } from "./address.js";
import { ask, key, url } from "./api.js";
import { byId, h } from "./dom.js";
import * as format from "./format.js";
import calls from "./pages/calls.js";
import capacity from "./pages/capacity.js";
import cost from "./pages/cost.js";
import fleet from "./pages/fleet.js";
import limits from "./pages/limits.js";
import pipeline from "./pages/pipeline.js";
import { Panel } from "./panel.js";
import { state } from "./parts.js";
import { toolbar } from "./toolbar.js";
import { View } from "./view.js";

const PAGES = { fleet, cost, limits, calls, capacity, pipeline };
const REFRESH_MS = 10_000;

// The open page. Its panels are made once the API has said who is looking.
let open;
let timer;

function openPage() {
  const name = Object.hasOwn(PAGES, setting("page")) ? setting("page") : "fleet";
  const page = PAGES[name];
  const link = ([other, { tab, title }]) =>
    h("a", { href: pageAddress(other), "aria-current": other === name && "page" }, tab ?? title);
  document.querySelector("nav").replaceChildren(...Object.entries(PAGES).map(link));
  document.title = `${page.title} · Fleetmeter`;
  byId("title").textContent = page.title;
  byId("question").textContent = page.question;
  byId("panels").ariaBusy = "true";
  open = { page };
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  const opened = open;
  try {
    const viewer = await ask(url("viewer"));
    if (opened === open) await showPanels(opened, viewer);
  } catch (error) {
    if (opened !== open) return;
    if (error.status === 401 || (error.status === 403 && key.get())) return askForKey(error);
    showFailure(opened, error);
  }
  if (opened !== open) return;
  byId("panels").ariaBusy = "false";
  byId("panels").style.minHeight = "";
  // Counted from the end of this refresh, so that a slow API is not asked faster than it answers.
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
}

async function showPanels(opened, viewer) {
  showViewer(viewer);
  const view = new View(viewer, opened.page.filters);
  if (!opened.panels) {
    opened.panels = opened.page
      .panels(view)
      .filter(Boolean)
      .map((spec) => new Panel(spec));
    showPage(
      view,
      opened.panels.map((panel) => panel.element),
    );
  }
  await Promise.all(opened.panels.map((panel) => panel.refresh(view)));
  showFreshness(`Updated ${format.second(new Date())}`);
}

function showPage(view, panels) {
  // Making the page anew must not cost the reader their place, while it loads or after.
  const focused = byId("page").querySelector("[name]:focus")?.name;
  byId("panels").style.minHeight = scrollY ? `${byId("panels").offsetHeight}px` : "";
  byId("toolbar").replaceChildren(...toolbar(view));
  byId("panels").replaceChildren(...panels);
  if (focused) byId("page").querySelector(`[name=${focused}]`)?.focus({ preventScroll: true });
  [byId("key-form").hidden, byId("page").hidden] = [true, false];
}

function showViewer({ role, tenant, currency, banner }) {
  format.useCurrency(currency);
  Object.assign(byId("banner"), { textContent: banner, hidden: !banner });
  Object.assign(byId("forget-key"), { title: `Signed in as ${tenant ?? role}`, hidden: !key.get() });
}

function showFailure(opened, error) {
  const badRange = error instanceof RangeError;
  if (!badRange && error.status === undefined) reportError(error);
  showFreshness(badRange ? "" : "Offline, trying again", "lost");
  if (opened.panels) return;
  const headline = badRange ? "This range cannot be shown" : "Cannot load the dashboard";
  showPage(undefined, [h("section.panel.card", { role: "alert" }, state(headline, error.message))]);
}

function showFreshness(textContent, className = "") {
  Object.assign(byId("freshness"), { textContent, className });
}

function askForKey(error) {
  byId("key-problem").textContent = key.get() ? error.message : "";
  key.forget();
  open = undefined;
  showFreshness("");
  byId("panels").replaceChildren();
  [byId("key-form").hidden, byId("page").hidden, byId("forget-key").hidden] = [false, true, true];
  byId("key-form").elements.key.focus();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(event.target.elements.key.value.trim());
  event.target.reset();
  openPage();
});
byId("forget-key").addEventListener("click", () => {
  key.forget();
  openPage();
});
document.addEventListener("visibilitychange", () => document.hidden || (open && refresh()));
addEventListener("popstate", openPage);
followLinks();
openPage();
