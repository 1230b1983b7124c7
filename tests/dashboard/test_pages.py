"""What the pages show of a small ledger, and how they are moved through."""

import csv

import httpx
import pytest
from playwright.sync_api import expect

from tests.dashboard.ledgers import DAY, LONG, MARKUP, TABS


def test_the_pages_show_the_ledgers_figures(dashboard):
    dashboard.open("fleet", **DAY)
    assert dashboard.tile("Calls").inner_text() == "44"
    smol = dashboard.rows("Nodes and models")[0]
    assert (smol["Node and model"], smol["Calls"]) == ("gpu-1 | smol", "31")
    assert float(smol["Decode"].removesuffix(" tok/s")) == pytest.approx(40, rel=0.02)

    dashboard.go_to("Cost")
    assert [dashboard.tile(name).inner_text() for name in ("Amount due", "GPU cost")] == ["$3.80", "$160.80"]
    assert dashboard.panel("Budgets").locator("td .badge").all_inner_texts() == ["Spent", "Nearly spent"]
    dashboard.panel("Charges by tenant").locator(".surface").hover()
    expect(dashboard.panel("Charges by tenant").locator(".tooltip .total")).to_have_text("Total$3.80")


def test_the_first_screen_leads_to_the_budget_behind_an_alert(dashboard):
    alert = dashboard.open("").panel("Needs attention").get_by_role("row").filter(has_text="acme").first
    alert.get_by_role("link", name="Budget").click()
    expect(dashboard.loaded().page.get_by_role("heading", level=1)).to_have_text("acme")
    [budget] = dashboard.rows("Budgets")
    # It is a total budget, so its spender is found however long ago that was.
    assert (budget["Spent"], budget["Most spent by"]) == ("$3.00", "review | $3.00")
    dashboard.page.get_by_role("link", name="review").click()
    assert set(dashboard.loaded().column("Calls", "Job")) == {"review"}


def test_a_long_call_takes_one_slot_for_as_long_as_it_ran(dashboard):
    chart = dashboard.open("fleet", since="2026-11-30T08:00", until="2026-11-30T09:00").panel("Slots in use")
    chart.locator(".surface").focus()
    dashboard.page.keyboard.press("Home")
    read = {}
    for _ in range(12):
        read[chart.locator(".tooltip strong").inner_text()] = chart.locator(".tooltip b").inner_text()
        dashboard.page.keyboard.press("ArrowRight")
    assert read == {f"Nov 30, 2026, 08:{minute} UTC": "1" for minute in range(20, 30)}


def test_a_first_429_is_a_step_down_from_where_the_cap_began(dashboard):
    [credential] = dashboard.open("limits", **DAY).rows("Credentials")
    assert (credential["Calls at once"], credential["429s"]) == ("11 of 16", "1")
    chart = dashboard.panel("Cap over time")
    chart.locator(".surface").focus()
    for key, cap in (("Home", "16"), ("End", "11")):
        dashboard.page.keyboard.press(key)
        expect(chart.locator(".tooltip b")).to_have_text(cap)
    assert chart.locator("path.line").get_attribute("d").startswith("M0,")


def test_an_old_reject_can_be_found(dashboard):
    rejects = dashboard.open("pipeline").panel("Rejects")
    expect(rejects).to_contain_text("1 to 20 of 26")
    rejects.get_by_label("Search", exact=True).fill("1999")
    dashboard.page.keyboard.press("Enter")
    [found] = dashboard.loaded().column("Rejects", "Known fields")
    assert MARKUP in found


def test_a_model_is_found_by_the_name_that_is_shown(dashboard):
    assert dashboard.open("calls", search="Cloud/large", **DAY).column("Calls", "Model") == ["cloud/large"]
    assert dashboard.column("Calls", "Cost") == ["no price"]


def test_retry_of_opens_the_call_that_was_retried(dashboard):
    dashboard.open("calls", call="again").page.get_by_role("link", name="twin").click()
    expect(dashboard.loaded().panel("One call")).to_contain_text("first-try")


def test_a_long_name_is_shown_whole(dashboard):
    name = dashboard.open("cost", **DAY).panel("Amounts due").get_by_role("link", name=LONG)
    assert name.evaluate("name => name.scrollWidth <= name.clientWidth && name.scrollHeight <= name.clientHeight")


def test_sizing_names_its_fields_and_keeps_them_when_a_filter_changes(dashboard):
    page = dashboard.open("capacity", **DAY).page
    entered = {"Pause between calls, s": "5", "Prompt tokens": "1000", "Reply tokens": "200", "Cards in a node": "8"}
    for label, value in entered.items():
        page.get_by_label(label).fill(value)
    # Its model is not the fleet's busiest.
    page.get_by_label("Node", exact=True).select_option(MARKUP)
    assert {label: dashboard.loaded().page.get_by_label(label).input_value() for label in entered} == entered
    page.get_by_role("button", name="Work it out").click()
    assert dashboard.loaded().problems() == ["Could not load this. Pause between calls, s: it needs agents."]

    page.get_by_label("Agents").fill("5")
    page.get_by_role("button", name="Work it out").click()
    assert dashboard.loaded().problems() == []
    expect(dashboard.panel("How many cards?").get_by_role("heading", level=3)).to_contain_text(MARKUP)
    cards = int(dashboard.tile("Cards").inner_text())
    assert cards == 8 * int(dashboard.tile("Nodes").inner_text())
    assert dashboard.tile("A month").inner_text() == f"${cards * 730 * 0.10:,.2f}"
    expect(dashboard.panel("How many cards?")).to_contain_text("at $0.10 a GPU-hour")


def test_what_users_name_stays_text_on_every_page(dashboard):
    dashboard.open("fleet", **DAY)
    for tab in ("Overview", "Fleet", "Cost", "Limits", "Calls", "Capacity"):
        expect(dashboard.go_to(tab).page.locator("#panels")).to_contain_text(MARKUP)
        for surface in dashboard.page.locator(".surface").all()[:1]:
            surface.hover()
            expect(surface.locator(".tooltip")).to_be_visible()
        assert dashboard.problems() == []
        assert dashboard.page.locator("img[src=x]").count() == 0
    expect(dashboard.open("pipeline", search="onerror").panel("Rejects")).to_contain_text(MARKUP)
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
    assert dashboard.settings() == {"page": "cost", "tenant": MARKUP, **DAY}
    page.reload()
    expect(dashboard.tile("Amount due")).to_have_text("$0.60")
    expect(dashboard.go_to("Fleet").tile("Calls")).to_have_text("12")

    page.get_by_role("link", name="24 h").click()
    assert dashboard.settings() == {"page": "fleet", "tenant": MARKUP, "since": "24h"}
    dashboard.loaded().page.get_by_text("Custom").click()
    page.keyboard.press("Escape")
    expect(page.get_by_label("From", exact=True)).to_be_hidden()
    page.keyboard.press("Enter")
    page.get_by_label("From", exact=True).fill("2026-12-01T10:00")
    page.get_by_label("To", exact=True).fill("2026-12-01T09:05")
    page.get_by_role("button", name="Apply").click()
    assert dashboard.problems() == ["The range must begin before it ends."]
    page.get_by_label("To", exact=True).fill("2026-12-01T10:05")
    page.get_by_role("button", name="Apply").click()
    expect(dashboard.tile("Calls")).to_have_text("5")
    page.go_back()
    expect(page.get_by_role("link", name="24 h")).to_have_attribute("aria-current", "true")


def test_no_axis_repeats_a_label(dashboard):
    days = {"since": "2026-11-30", "until": "2026-12-02"}
    for name, settings in (("fleet", days), ("limits", days), ("cost", {"month": "2026-12", "tenant": LONG})):
        axes = dashboard.open(name, **settings).page.locator(".axis")
        expect(axes.first).to_be_attached()
        for labels in (axis.locator("text").all_text_contents() for axis in axes.all()):
            assert 1 < len(labels) == len(set(labels)), labels


def test_a_tap_on_a_chart_leaves_its_values(fleet, new_tab):
    dashboard = new_tab(fleet.url, key=fleet.keys["admin"], has_touch=True).open("cost", **DAY)
    dashboard.panel("Charges by tenant").locator(".surface").tap()
    tooltip = dashboard.panel("Charges by tenant").locator(".tooltip")
    assert tooltip.is_visible()
    dashboard.page.get_by_role("heading", level=1).tap()
    expect(tooltip).to_be_hidden()


def test_dragging_across_a_chart_zooms_in(dashboard):
    surface = dashboard.open("fleet", **DAY).panel("Slots in use").locator(".surface")
    width = surface.bounding_box()["width"]
    surface.drag_to(
        surface, source_position={"x": width * 9.5 / 24, "y": 50}, target_position={"x": width * 11.5 / 24, "y": 50}
    )
    zoomed = dashboard.settings()
    assert (zoomed["since"][:13], zoomed["until"][:13]) == ("2026-12-01T09", "2026-12-01T11")


def test_times_are_the_billing_zones_and_say_so(fleet, new_tab):
    dashboard = new_tab(fleet.url, key=fleet.keys["admin"], timezone_id="Pacific/Kiritimati").open("calls", **DAY)
    assert dashboard.column("Calls", "Ended")[0] == "Dec 1, 2026, 10:40:20 UTC"


def test_calls_are_searched_paged_and_shown_as_a_timeline(dashboard):
    page = dashboard.open("calls", **DAY).page
    page.get_by_role("searchbox").fill("ACME-")
    page.keyboard.press("Enter")
    assert len(dashboard.loaded().rows("Calls")) == 25
    page.get_by_role("link", name="Next page").click()
    assert [row["Ended"] for row in dashboard.loaded().rows("Calls")] == [
        f"Dec 1, 2026, 10:0{m}:10 UTC" for m in range(4, -1, -1)
    ]

    page.get_by_role("link", name="Dec 1, 2026, 10:02:10 UTC").click()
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
    page.goto(f"{fleet.url}/?page=cost&since=2026-12-01&until=2026-12-02&tenant=another")

    def enter(key):
        page.get_by_label("Key", exact=True).fill(key)
        page.keyboard.press("Enter")

    enter("wrong")
    expect(page.locator("#key-problem")).not_to_be_empty()
    enter(fleet.keys["node"])
    expect(page.locator("#key-problem")).to_have_text("A node key may not use this route.")
    enter(fleet.keys["acme"])
    expect(dashboard.tile("Amount due")).to_have_text("$3.00")
    assert (dashboard.loaded().problems(), dashboard.column("Budgets", "Spent")) == ([], ["$3.00"])
    assert "tenant" not in dashboard.settings()

    page.get_by_label("Format").select_option("csv")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    statement = csv.DictReader(download.value.path().read_text(encoding="utf-8-sig").splitlines())
    assert {line["tenant"] for line in statement} == {"acme"}

    assert [row["Calls"] for row in dashboard.go_to("Fleet").rows("Nodes and models")] == ["30", "1"]
    tabs = page.get_by_role("navigation").get_by_role("link").all_inner_texts()
    assert tabs == ["Overview", "Fleet", "Cost", "Calls", "Capacity"]
    for tab in tabs:
        assert dashboard.go_to(tab).problems() == []
        expect(page.locator("main")).not_to_contain_text(MARKUP)
    assert dashboard.open("tenant", **DAY).problems() == []
    expect(dashboard.open("pipeline").page.locator("#panels")).to_contain_text("Not for this key")

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Enter your key")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_route_that_fails_spoils_only_its_own_panel_and_stops_the_clock(dashboard):
    dashboard.page.route("**/v1/gpu-cost?*", lambda route: route.fulfill(status=503, json={"detail": "S3 is down."}))
    assert dashboard.open("cost", **DAY).problems() == ["Could not load this. S3 is down."]
    assert dashboard.tile("Amount due").inner_text() == "$3.80"
    assert dashboard.page.locator("#freshness").inner_text() == "1 panel failed"

    dashboard.page.unroute("**/v1/gpu-cost?*")
    dashboard.refresh()
    expect(dashboard.page.locator("#freshness")).to_contain_text("Updated")
    dashboard.page.context.set_offline(True)
    dashboard.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(dashboard.page.locator("#freshness")).to_contain_text("Offline")
    assert dashboard.tile("Amount due").inner_text() == "$3.80"


def test_bad_input_gets_its_cause_and_a_way_back(dashboard):
    page = dashboard.open("fleet", since="soon").page
    expect(page.get_by_role("alert").last).to_contain_text("The range's start, “soon”, is not a date")
    page.get_by_role("link", name="24 h").click()
    expect(dashboard.tile("Calls")).to_have_text("0")
    page.get_by_role("link", name="Show that week").click()
    expect(dashboard.tile("Calls")).to_have_text("49")
    [problem] = dashboard.open("calls", outcome="fine").problems()
    assert problem.startswith("Could not load this. Outcome: ")


def test_every_page_fits_a_phone_in_the_dark(fleet, new_tab):
    phone = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
    dashboard = new_tab(fleet.url, key=fleet.keys["admin"], **phone).open("fleet", **DAY)
    expect(dashboard.page.locator("html")).to_have_css("background-color", "rgb(15, 18, 23)")
    for tab in TABS:
        assert (tab, dashboard.go_to(tab).fits_its_window(), dashboard.serious_faults()) == (tab, True, [])


def test_files_need_no_key_and_are_fetched_again_only_when_changed(fleet):
    module = httpx.get(f"{fleet.url}/static/main.js")
    assert module.status_code == 200
    assert httpx.get(module.url, headers={"If-None-Match": module.headers["etag"]}).status_code == 304
    assert httpx.get(f"{fleet.url}/static/%2e%2e/auth.py").status_code == 404
    assert httpx.get(f"{fleet.url}/v1/viewer").status_code == 401
