"""An admin's changes, from books that have no key yet."""

import httpx
from playwright.sync_api import expect

from tests.dashboard.ledgers import TABS, api_over
from tests.support.books import Books, call


def change(dashboard, button, confirm, **fields):
    """By keyboard alone. It gives the dialog."""
    dashboard.page.get_by_role("button", name=button).first.press("Enter")
    dialog = dashboard.page.get_by_role("dialog")
    for name, value in fields.items():
        dialog.locator(f"[name={name}]").fill(value)
    dialog.get_by_role("button", name=confirm, exact=True).press("Enter")
    return dialog


def section(dashboard, name):
    dashboard.page.get_by_role("group", name="Sections").get_by_role("link", name=name).click()
    return dashboard.loaded().panel(name)


def test_empty_books_say_what_to_do_on_every_page(tmp_path, new_tab):
    with api_over(Books(tmp_path)) as url:
        dashboard = new_tab(url).open("overview")
        expect(dashboard.panel("Make the first call")).to_contain_text("fleetmeter up --upstream")
        for tab in TABS:
            assert (tab, dashboard.go_to(tab).problems()) == (tab, [])
            expect(dashboard.page.locator(".state").first).to_be_visible()


def test_keys_budgets_prices_costs_and_a_closing_reach_the_books_and_the_trail(tmp_path, new_tab):
    books = Books(tmp_path)
    first_day = books.value("SELECT strftime(date_trunc('month', now() - INTERVAL 40 DAY), '%Y-%m-%d')")
    used = {"ended_at": f"{first_day}T12:00:00Z", "provider": "cloud", "input_tokens": 2_000_000}
    books.store(call(model="large", **used), call(model="new", **used))
    with api_over(books) as url:
        dashboard = new_tab(url).open("admin")
        page = dashboard.page
        dialog = change(dashboard, "New key", "Create", name="mine")
        headers = {"Authorization": f"Bearer {dialog.locator('pre').inner_text()}"}
        viewer = httpx.get(f"{url}/v1/viewer", headers=headers, timeout=60).json()
        assert viewer["role"] == "admin"
        page.keyboard.press("Enter")
        expect(dashboard.panel("Keys")).to_contain_text("mine")

        page.get_by_role("button", name="New key").click()
        dialog.get_by_label("Tenant", exact=True).fill("acme")
        dialog.get_by_label("Tags").fill("project=atlas")
        dialog.get_by_label("Requests a minute").fill("60")
        dialog.get_by_label("Expires").fill("soon")
        dialog.get_by_role("button", name="Create").click()
        expect(dialog.get_by_role("alert")).to_contain_text("Expires: ")
        assert dashboard.serious_faults() == []
        dialog.get_by_label("Expires").fill("90d")
        page.keyboard.press("Enter")
        dialog.get_by_role("button", name="Done").click()
        expect(dashboard.panel("Keys")).to_contain_text("project=atlas; 60 requests a minute")
        change(dashboard, "Rotate", "Rotate").get_by_role("button", name="Done").click()
        expect(dashboard.panel("Keys").locator("tbody tr")).to_have_count(3)
        change(dashboard, "Revoke", "Revoke")
        expect(dashboard.panel("Keys").locator("td .badge")).to_have_text(["Revoked", "Valid", "Valid"])

        prices = section(dashboard, "Prices")
        rates = {"provider": "cloud", "model": "large", "per_million_input": "1.25", "from": first_day}
        expect(change(dashboard, "New price", "Set", **rates)).to_contain_text("Charges changed by +$2.50")
        page.keyboard.press("Escape")
        expect(prices).to_contain_text("1.25")
        change(dashboard, "Change", "Set", per_million_input="3", **{"from": first_day})
        expect(dialog).to_contain_text("+$3.50")
        page.keyboard.press("Escape")

        budgets = section(dashboard, "Budgets")
        change(dashboard, "New budget", "Set", tenant="acme", limit="500", reason="Q1 plan")
        expect(budgets).to_contain_text("$500.00 a month")
        page.keyboard.press("Escape")
        change(dashboard, "Change", "Change", limit="800")
        expect(budgets).to_contain_text("$800.00 a month")
        page.keyboard.press("Escape")
        change(dashboard, "Remove", "Remove")
        expect(budgets).to_contain_text("No budgets")

        costs = section(dashboard, "Node costs")
        change(dashboard, "New node cost", "Set", node="gpu-1", gpus="8", per_gpu_hour="4.4")
        expect(costs).to_contain_text("$4.40")
        page.keyboard.press("Escape")

        month = section(dashboard, "Months").get_by_role("row").last
        month.get_by_role("button", name="Close").click()
        expect(dialog).to_contain_text("at $6.00")
        expect(dialog).to_contain_text("has no price")
        dialog.get_by_label("Close it all the same").check()
        dialog.get_by_role("button", name="Close the month").click()
        expect(month).to_contain_text("Closed")
        assert httpx.get(f"{url}/v1/statement?month={first_day[:7]}", headers=headers, timeout=60).json()["closed"]

        section(dashboard, "Audit trail")
        trail = dashboard.rows("Audit trail")
        assert trail[0]["What"] == "Closing"
        [planned] = [row for row in trail if row["Reason"] == "Q1 plan"]
        assert (planned["After"], viewer["key_id"] in planned["Who"]) == ("Limit: 500", True)
        assert dashboard.serious_faults() == []
