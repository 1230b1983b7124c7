// The shell: which page is open, the key, and refreshing.

import { followLinks, note, pageAddress, setting } from "./address.js";
import { ask, key, url } from "./api.js";
import { useZone } from "./calendar.js";
import { byId, h, keepingFocus } from "./dom.js";
import * as format from "./format.js";
import { outages } from "./outages.js";
import { PAGES } from "./pages/index.js";
import { Panel } from "./panel.js";
import { state } from "./parts.js";
import { forgetArrangements } from "./table.js";
import { offerNames, toolbar } from "./toolbar.js";
import { forgetMoney, may, View } from "./view.js";

const REFRESH_MS = 10_000;
const OUTAGES_REFRESH_MS = 5_000;

// The open page. Its panels are made once the API has said who is looking.
let open;
let timer;

function openPage() {
  const name = Object.hasOwn(PAGES, setting("page")) ? setting("page") : "overview";
  const isAnother = open && open.name !== name;
  open?.view?.leave();
  forgetMoney();
  if (isAnother) forgetArrangements();
  byId("panels").ariaBusy = "true";
  open = { name, page: PAGES[name], isAnother };
  refresh();
}

async function refresh() {
  const opened = open;
  // One at a time, so that a slow API is not asked faster than it answers.
  opened.isDueAgain = opened.isRefreshing;
  if (opened.isRefreshing) return;
  opened.isRefreshing = true;
  clearTimeout(timer);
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
  opened.isRefreshing = false;
  timer = setTimeout(() => document.hidden || refresh(), opened.isDueAgain ? 0 : REFRESH_MS);
}

async function showPanels(opened, viewer) {
  showViewer((opened.viewer = viewer));
  // A link from an admin may name any tenant, and a tenant's key sees only its own.
  if (viewer.tenant && setting("tenant")) note({ tenant: null });
  const view = (opened.view = new View(viewer, opened.page));
  if (!opened.panels) {
    opened.panels = specsOf(opened.page, view).map((spec) => new Panel(spec));
    showPage(
      opened,
      view,
      opened.panels.map((panel) => panel.element),
    );
  }
  const refreshes = opened.panels.map((panel) => panel.refresh(view));
  await Promise.all([...refreshes, offerNames(byId("toolbar"), view), showOutages()]);
  if (opened === open) showOutcome(opened);
}

function specsOf(page, view) {
  const allowed = ({ needs }) => !needs || view.may(needs);
  const saying = (...words) => [{ title: page.title, show: async () => state(...words) }];
  if (!allowed(page)) return saying("Not for this key", `A ${view.viewer.role} key cannot see this page.`);
  if (page.about && !subjectOf(page, view.viewer)) return saying(`Choose a ${page.about} above`);
  return page.panels(view).filter((spec) => spec && allowed(spec));
}

const subjectOf = ({ about }, viewer) => about && (viewer?.[about] ?? setting(about));

function showPage({ name, page, viewer, isAnother }, view, panels) {
  const tabs = Object.entries(PAGES).filter(
    ([, { under, needs }]) => !under && (!needs || (viewer && may(viewer, needs))),
  );
  const link = ([other, { tab, title }]) => {
    // The node or tenant that a page is about is no filter for the next one.
    const href = pageAddress(other, page.about && { [page.about]: null });
    return h("a", { href, "aria-current": other === (page.under ?? name) && "page" }, tab ?? title);
  };
  const title = subjectOf(page, viewer) ?? page.title;
  document.title = `${title} · Fleetmeter`;
  byId("title").textContent = title;
  byId("question").textContent = page.question;
  // Making the page anew must not cost the reader their place, while it loads or after.
  byId("panels").style.minHeight = scrollY ? `${byId("panels").offsetHeight}px` : "";
  keepingFocus(document.body, () => {
    document.querySelector("nav").replaceChildren(...tabs.map(link));
    byId("toolbar").replaceChildren(...(viewer ? toolbar(page, view) : []));
    byId("panels").replaceChildren(...panels);
  });
  [byId("key-form").hidden, byId("page").hidden] = [true, false];
  if (isAnother) byId("title").focus({ preventScroll: true });
}

function showViewer({ role, tenant, currency, billing_timezone, banner }) {
  useZone(billing_timezone);
  format.useUnits(currency, billing_timezone);
  byId("zone").textContent = `Times and months are in ${billing_timezone}.`;
  Object.assign(byId("banner"), { textContent: banner, hidden: !banner });
  Object.assign(byId("forget-key"), { title: `Signed in as ${tenant ?? role}`, hidden: !key.get() });
}

/** If it cannot be learned, the line stays as it is, and the next refresh says what is wrong. */
async function showOutages() {
  const lines = open?.viewer && (await outages(open.viewer).catch(() => null));
  const element = byId("outages");
  // A screen reader would read it out again each time that it was replaced.
  if (lines && lines.map((line) => line.textContent).join("") !== element.textContent)
    element.replaceChildren(...lines);
}

/** The time moves on only when every panel has new figures. */
function showOutcome(opened) {
  const failed = opened.panels.filter((panel) => panel.hasFailed).length;
  if (failed) showFreshness(`${format.plural(failed, "panel")} failed`, "lost");
  else if (opened.panels.some((panel) => panel.isPaused)) showFreshness("Paused while you read", "held");
  else showFreshness(`Updated ${format.second(Date.now())}`);
}

function showFailure(opened, error) {
  const badTime = error instanceof RangeError;
  if (!badTime && error.status === undefined) reportError(error);
  showFreshness(badTime ? "" : "Offline, trying again", "lost");
  if (opened.panels) return;
  const headline = badTime ? "This time cannot be shown" : "Cannot load the dashboard";
  showPage(opened, undefined, [h("section.panel.card", { role: "alert" }, state(headline, error.message))]);
}

function showFreshness(textContent, className = "") {
  Object.assign(byId("freshness"), { textContent, className });
}

function askForKey(error) {
  byId("key-problem").textContent = key.get() ? error.message : "";
  key.forget();
  open = undefined;
  showFreshness("");
  for (const element of [byId("panels"), byId("outages"), document.querySelector("nav")]) element.replaceChildren();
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
byId("skip").addEventListener("click", () => byId("title").focus());
document.addEventListener("visibilitychange", () => document.hidden || (open && refresh()));
addEventListener("bookschange", () => {
  forgetMoney();
  if (open) refresh();
});
addEventListener("popstate", openPage);
setInterval(() => document.hidden || showOutages(), OUTAGES_REFRESH_MS);
followLinks();
openPage();
