"""The dashboard in Chromium, over small ledgers whose figures can be worked out by hand."""

import contextlib
import csv
import threading
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from fleetmeter_api.app import create_app
from fleetmeter_api.server import listen, serve
from tests.support.books import Books, call, mint_key, price, timing
from tests.support.processes import DEADLINE_S

MARKUP = "<img src=x onerror=alert(1)>"
LONG = "x" * 500
TABS = ("Fleet", "Cost", "Limits", "Calls", "Capacity", "Pipeline")
DAY = {"since": "2026-12-01", "until": "2026-12-02"}


def served(minute, seconds, **fields):
    """A call that began at 10:MINUTE and its timing: 2 s queued, 1 s of prompt, and the rest decode."""
    times = {"sent_at": f"2026-12-01T10:{minute:02}:00Z", "ended_at": f"2026-12-01T10:{minute:02}:{seconds:02}Z"}
    event = call(input_tokens=1000, cached_tokens=0, output_tokens=40 * (seconds - 1), **times, **fields)
    speeds = {"prompt_ms": 1000, "decode_ms": (seconds - 1) * 1000, "prompt_tps": 1000, "decode_tps": 40}
    return [event, timing(event, queued_ms=2000, first_token_ms=1000, concurrency=1, **speeds)]


def events():
    """At 0.01 a second, acme spends 3.00, the tenant named with markup 0.60, and the one with a long name 0.20."""
    hostile = {"tenant": MARKUP, "job": MARKUP, "node": MARKUP, "model": MARKUP, "hardware": MARKUP}
    throttle = {"type": "throttle", "id": "t", "node": "gpu-1", "provider": MARKUP, "credential": MARKUP, "status": 429}
    day = {"valid_from": "2026-12-01T00:00:00Z", "valid_until": "2026-12-02T00:00:00Z"}
    return [
        price(per_second="0.01"),
        price(per_second="0.01", model=MARKUP),
        {"type": "node_cost", "node": "gpu-1", "per_gpu_hour": "3.60", **day},
        {"type": "node_cost", "node": MARKUP, "per_gpu_hour": "0.10", **day},
        {"type": "budget", "tenant": "acme", "limit": "3.50"},
        {"type": "budget", "tenant": MARKUP, "job": MARKUP, "limit": "0.50"},
        *(event for minute in range(30) for event in served(minute, 10, id=f"acme-{minute:02}", job="review")),
        *(event for minute in range(12) for event in served(minute, 5, **hostile, id=f"{MARKUP}{minute}")),
        *served(40, 20, tenant=LONG, job=LONG),
        call(id="unpriced", provider="cloud", model="large", outcome="error", status=500),
        {**throttle, "ended_at": "2026-12-01T10:30:00Z"},
        call(tenant=MARKUP, ended_at="1999-01-01T00:00:00Z"),
    ]


@contextlib.contextmanager
def api_over(books):
    ready, stop = threading.Event(), threading.Event()
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=serve, args=(create_app(books.settings), listener, stop, ready.set))
        thread.start()
        try:
            assert ready.wait(DEADLINE_S)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            stop.set()
            thread.join()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    books = Books(tmp_path_factory.mktemp("data"), api={"banner": MARKUP})
    keys = {"admin": mint_key("admin"), "acme": mint_key("tenant", tenant="acme"), "node": mint_key("node")}
    assert len(books.store(*events(), *(key for key, _ in keys.values())).rejects) == 1
    with api_over(books) as url:
        yield SimpleNamespace(url=url, keys={name: secret for name, (_, secret) in keys.items()})


@pytest.fixture
def dashboard(fleet, new_tab):
    return new_tab(fleet.url, key=fleet.keys["admin"])


def settings_in(page):
    return {name: value for name, [value] in parse_qs(urlsplit(page.url).query).items()}


def test_the_pages_show_the_ledgers_figures(dashboard):
    dashboard.open("fleet", **DAY)
    assert dashboard.tile("Calls").inner_text() == "44"
    smol = dashboard.rows("Nodes and models")[0]
    assert (smol["Node and model"], smol["Calls"]) == ("gpu-1 | smol", "31")
    assert float(smol["Decode"].removesuffix(" tok/s")) == pytest.approx(40, rel=0.02)

    dashboard.go_to("Cost")
    assert [dashboard.tile(name).inner_text() for name in ("Spend", "GPU cost")] == ["$3.80", "$88.80"]
    expect(dashboard.page.locator(".tiles")).to_contain_text("leaves out 1 unpriced call")
    assert [row["Spend"] for row in dashboard.rows("Costliest jobs")] == ["$3.00", "$0.60", "$0.20", "unpriced"]
    gpu = dashboard.rows("GPU cost against idle")[0]
    assert (gpu["Node"], gpu["Busy"], gpu["Idle"]) == ("gpu-1", "$0.32", "$86.08")
    assert dashboard.panel("Budgets").locator(".badge").all_inner_texts() == ["Spent", "Nearly spent"]
    dashboard.panel("Spend by tenant").locator(".surface").hover()
    expect(dashboard.panel("Spend by tenant").locator(".tooltip .total")).to_have_text("Total$3.80")

    [credential] = dashboard.go_to("Limits").rows("Credentials")
    assert (credential["Cap"], credential["429s"]) == ("11 of 16", "1")


def test_what_users_name_stays_text_on_every_page(dashboard):
    dashboard.open("fleet", **DAY)
    for tab in TABS[:-1]:
        expect(dashboard.go_to(tab).page.locator("#panels")).to_contain_text(MARKUP)
        for surface in dashboard.page.locator(".surface").all()[:1]:
            surface.hover()
            expect(surface.locator(".tooltip")).to_be_visible()
        assert dashboard.problems() == []
        assert dashboard.page.locator("img[src=x]").count() == 0
    expect(dashboard.open("pipeline").panel("Latest rejects")).to_contain_text(MARKUP)
    expect(dashboard.open("calls", call=f"{MARKUP}3", tenant=MARKUP).panel("One call")).to_contain_text(MARKUP)
    expect(dashboard.page.locator("#banner")).to_have_text(MARKUP)
    assert dashboard.page.locator("img[src=x]").count() == 0


def test_the_browser_refuses_to_make_markup_from_a_string(dashboard):
    page = dashboard.open("pipeline").page
    attempt = "markup => { try { document.body.innerHTML = markup } catch (error) { return error.name } }"
    assert page.evaluate(attempt, "<b>bold</b>") == "TypeError"
    assert all("TrustedHTML" in fault for fault in dashboard.faults)
    dashboard.page.close()
    dashboard.faults.clear()


def test_range_and_filters_live_in_the_address(dashboard):
    page = dashboard.open("cost", **DAY).page
    page.get_by_label("Tenant", exact=True).select_option(MARKUP)
    assert settings_in(page) == {"page": "cost", "tenant": MARKUP, **DAY}
    page.reload()
    expect(dashboard.tile("Spend")).to_have_text("$0.60")
    expect(dashboard.go_to("Fleet").tile("Calls")).to_have_text("12")

    page.get_by_role("link", name="24 h").click()
    assert settings_in(page) == {"page": "fleet", "tenant": MARKUP, "since": "24h"}
    dashboard.loaded().page.get_by_text("Custom").click()
    page.get_by_label("From", exact=True).fill("2026-12-01T10:00")
    page.get_by_label("To", exact=True).fill("2026-12-01T10:05")
    page.get_by_role("button", name="Apply").click()
    expect(dashboard.tile("Calls")).to_have_text("5")
    page.go_back()
    expect(page.get_by_role("link", name="24 h")).to_have_attribute("aria-current", "true")


def test_dragging_across_a_chart_zooms_in(dashboard):
    surface = dashboard.open("cost", **DAY).panel("Spend by tenant").locator(".surface")
    width = surface.bounding_box()["width"]
    surface.drag_to(
        surface, source_position={"x": width * 9.5 / 24, "y": 50}, target_position={"x": width * 11.5 / 24, "y": 50}
    )
    zoomed = settings_in(dashboard.page)
    assert (zoomed["since"][:13], zoomed["until"][:13]) == ("2026-12-01T09", "2026-12-01T11")


def test_days_and_times_are_the_browsers(fleet, new_tab):
    dashboard = new_tab(fleet.url, key=fleet.keys["admin"], timezone_id="Pacific/Kiritimati")
    dashboard.open("cost", since="2026-11-28", until="2026-12-05").panel("Spend by tenant").locator(".surface").hover()
    expect(dashboard.panel("Spend by tenant").locator(".tooltip strong")).to_have_text("Wed, Dec 2")
    assert dashboard.go_to("Calls").rows("Calls")[0]["Ended"] == "Dec 2, 00:40:20"


def test_calls_are_searched_paged_and_shown_as_a_timeline(dashboard):
    page = dashboard.open("calls", **DAY).page
    page.get_by_role("searchbox").fill("ACME-")
    page.keyboard.press("Enter")
    assert len(dashboard.loaded().rows("Calls")) == 25
    page.get_by_role("link", name="Next page").click()
    assert [row["Ended"] for row in dashboard.loaded().rows("Calls")] == [
        f"Dec 1, 10:0{m}:10" for m in range(4, -1, -1)
    ]

    page.get_by_role("link", name="Dec 1, 10:02:10").click()
    expect(dashboard.loaded().panel("One call")).to_contain_text("acme-02")
    track = page.locator(".track").first.bounding_box()
    queue, _, prompt, decode = (bar.bounding_box() for bar in page.locator(".track i").all())
    starts_s = [12 * (bar["x"] - track["x"]) / track["width"] for bar in (queue, prompt, decode)]
    lengths_s = [12 * bar["width"] / track["width"] for bar in (queue, prompt, decode)]
    assert (starts_s, lengths_s) == (pytest.approx([0, 2, 3], abs=0.05), pytest.approx([2, 1, 9], abs=0.05))

    assert dashboard.open("calls", call="unpriced").page.locator(".timeline").inner_text().count("not measured") == 4


def test_it_asks_for_a_key_and_shows_a_tenant_its_own_part(fleet, new_tab):
    dashboard = new_tab(fleet.url)
    page = dashboard.page
    page.goto(f"{fleet.url}/?page=cost&since=2026-12-01&until=2026-12-02")

    def enter(key):
        page.get_by_label("Key", exact=True).fill(key)
        page.keyboard.press("Enter")

    enter("wrong")
    expect(page.locator("#key-problem")).not_to_be_empty()
    enter(fleet.keys["node"])
    expect(page.locator("#key-problem")).to_have_text("A node key may not use this route.")
    enter(fleet.keys["acme"])
    expect(dashboard.tile("Spend")).to_have_text("$3.00")

    dashboard.loaded().page.get_by_label("Month").fill("2026-12")
    page.get_by_label("Format").select_option("csv")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    statement = csv.DictReader(download.value.path().read_text(encoding="utf-8-sig").splitlines())
    assert {line["tenant"] for line in statement} == {"acme"}

    assert [row["Calls"] for row in dashboard.go_to("Fleet").rows("Nodes and models")] == ["30", "1"]
    for tab in TABS:
        assert dashboard.go_to(tab).problems() == []
        expect(page.locator("main")).not_to_contain_text(MARKUP)
    expect(dashboard.panel("Lag")).to_contain_text("Not for this key")

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Enter your key")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_route_that_fails_spoils_only_its_own_panel(dashboard):
    dashboard.page.route("**/v1/gpu-cost?*", lambda route: route.fulfill(status=503, json={"detail": "S3 is down."}))
    assert dashboard.open("cost", **DAY).problems() == ["Could not load this. S3 is down."]
    assert dashboard.tile("Spend").inner_text() == "$3.80"
    assert len(dashboard.rows("Costliest jobs")) == 4


def test_bad_input_gets_its_cause_and_a_way_back(dashboard):
    page = dashboard.open("fleet", since="soon").page
    expect(page.get_by_role("alert").last).to_contain_text("The address says since=soon.")
    page.get_by_role("link", name="24 h").click()
    expect(dashboard.tile("Calls")).to_have_text("0")
    page.get_by_role("link", name="Show that week").click()
    expect(dashboard.tile("Calls")).to_have_text("44")
    [problem] = dashboard.open("calls", outcome="fine").problems()
    assert "outcome" in problem


def test_every_page_fits_a_phone_in_the_dark(fleet, new_tab):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    dashboard = new_tab(fleet.url, key=fleet.keys["admin"], **phone).open("fleet", **DAY)
    expect(dashboard.page.locator("html")).to_have_css("background-color", "rgb(15, 18, 23)")
    assert [tab for tab in TABS if not dashboard.go_to(tab).fits_its_window()] == []


def test_a_new_install_says_what_to_do_then_refreshes_itself_through_an_outage(tmp_path, new_tab):
    books = Books(tmp_path, billing={"currency": "EUR"})
    with api_over(books) as url:
        dashboard = new_tab(url)
        page = dashboard.page
        page.clock.install()
        dashboard.open("fleet")
        for tab in reversed(TABS):
            assert dashboard.go_to(tab).problems() == []
            expect(page.locator(".state").first).to_be_visible()
        expect(dashboard.panel("Nodes and models")).to_contain_text("fleetmeter up --upstream")

        books.store(price(per_million_output="2"), call(ended_at=datetime.now(UTC), output_tokens=10**6))
        page.clock.fast_forward(10_000)
        expect(dashboard.tile("Spend")).to_have_text("€2.00")
        expect(page.locator(".panel[aria-busy=true]")).to_have_count(0)

        def refreshed_until(freshness):
            while freshness not in page.locator("#freshness").inner_text():
                page.clock.fast_forward(10_000)

        page.context.set_offline(True)
        refreshed_until("Offline")
        assert dashboard.tile("Spend").inner_text() == "€2.00"
        page.context.set_offline(False)
        refreshed_until("Updated")


def test_files_need_no_key_and_are_fetched_again_only_when_changed(fleet):
    library = httpx.get(f"{fleet.url}/static/d3.js")
    assert library.status_code == 200
    assert httpx.get(library.url, headers={"If-None-Match": library.headers["etag"]}).status_code == 304
    assert httpx.get(f"{fleet.url}/static/%2e%2e/auth.py").status_code == 404
    assert httpx.get(f"{fleet.url}/v1/viewer").status_code == 401
