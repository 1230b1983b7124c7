"""A real browser, and the ways in which tests read the dashboard."""

import shutil
from types import SimpleNamespace
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.ledgers import MARKUP, api_over, events
from tests.support.books import Books, mint_key
from tests.support.processes import DEADLINE_S
from tests.support.services import MissingTool

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)

expect.set_options(timeout=DEADLINE_S * 1000)


class Dashboard:
    """One tab. Whatever a test does in it, no script may fail, no dialog open, and no other host be asked."""

    def __init__(self, page, url):
        self.page, self.url = page, url
        self.faults = []
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("dialog", lambda dialog: (self.faults.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
        page.on("console", self._note_console)
        page.on(
            "request",
            lambda request: request.url.startswith((url, "data:", "blob:")) or self.faults.append(request.url),
        )

    def open(self, name, **settings):
        self.page.goto(f"{self.url}/?{urlencode({'page': name, **settings})}")
        return self.loaded()

    def go_to(self, tab):
        self.page.get_by_role("navigation").get_by_text(tab).click()
        return self.loaded()

    def loaded(self):
        self.page.wait_for_selector("#panels[aria-busy=false]")
        return self

    def panel(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def tile(self, name):
        return self.page.locator(f".tiles dt:text-is('{name}') + dd")

    def rows(self, title):
        """A panel's table, with each cell's lines joined by a bar."""
        script = """table => [...table.tBodies[0].rows].map(row => Object.fromEntries(
            [...row.cells].map(cell => [cell.dataset.head, cell.innerText.trim().replace(/\\n+/g, " | ")])))"""
        return self.panel(title).locator("table").first.evaluate(script)

    def column(self, title, head):
        return [row[head] for row in self.rows(title)]

    def settings(self):
        return {name: value for name, [value] in parse_qs(urlsplit(self.page.url).query).items()}

    def refresh(self):
        """What the timer does, without the wait for it."""
        with self.page.expect_response("**/v1/viewer?*"):
            self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def serious_faults(self):
        """What axe-core finds in the page as it stands."""
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(AXE_SCRIPT)
        found = self.page.evaluate("axe.run({resultTypes: ['violations'], preload: false})")["violations"]
        serious = [fault for fault in found if fault["impact"] in ("serious", "critical")]
        return [(fault["id"], fault["nodes"][0]["html"], fault["nodes"][0]["failureSummary"]) for fault in serious]

    def problems(self):
        return self.page.locator(".problem:visible").all_inner_texts()

    def fits_its_window(self):
        return self.page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")

    def _note_console(self, message):
        # A refusal by the API is logged too, and is the page's to show.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)


# For a module and no longer, because Playwright keeps an event loop running, beside which no async test can.
@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        raise MissingTool("needs Chromium on PATH: apt install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    books = Books(tmp_path_factory.mktemp("data"), api={"banner": MARKUP})
    keys = {"admin": mint_key("admin"), "acme": mint_key("tenant", tenant="acme"), "node": mint_key("node")}
    assert len(books.store(*events(), *(key for key, _ in keys.values())).rejects) == 26
    with api_over(books) as url:
        yield SimpleNamespace(url=url, keys={name: secret for name, (_, secret) in keys.items()})


@pytest.fixture
def dashboard(fleet, new_tab):
    return new_tab(fleet.url, key=fleet.keys["admin"])


@pytest.fixture
def new_tab(browser):
    tabs = []

    def new_tab(url, *, key=None, **options):
        context = browser.new_context(**{"timezone_id": "UTC", "viewport": {"width": 1280, "height": 900}, **options})
        context.set_default_timeout(DEADLINE_S * 1000)
        if key:
            context.add_init_script(f"sessionStorage.setItem('fleetmeter-key', '{key}')")
        tabs.append(Dashboard(context.new_page(), url))
        return tabs[-1]

    yield new_tab
    for tab in tabs:
        tab.page.context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []
