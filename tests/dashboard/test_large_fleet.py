"""500 nodes, two of them bad, and 5,000 tenants."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.ledgers import DAY, api_over, large_fleet
from tests.support.books import Books

BAD = ["node-498 | smol", "node-499 | smol"]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    books = Books(tmp_path_factory.mktemp("data"))
    books.store(
        *large_fleet("2026-12-01"), *({"type": "budget", "tenant": f"team-{n}", "limit": "9"} for n in range(5000))
    )
    with api_over(books) as url:
        yield url


def test_the_bad_nodes_come_first_and_have_one_colour_each(url, new_tab):
    dashboard = new_tab(url).open("fleet", **DAY)
    first = dashboard.rows("Nodes and models")[:3]
    assert sorted(row["Node and model"] for row in first[:2]) == BAD
    assert [row["Verdict"] for row in first] == ["Slower than identical"] * 2 + ["Healthy"]

    script = "names => names.map(it => [it.innerText.split(' ')[0].trim(), it.firstChild.style.background])"
    colors = [
        {
            name: color
            for name, color in dashboard.panel(title).locator(".named").evaluate_all(script)
            if "rest" not in color
        }
        for title in ("Nodes and models", "Slots in use", "Decode speed")
    ]
    assert colors[0] == colors[1] == colors[2]
    assert {"node-498", "node-499"} < colors[0].keys()
    assert len(set(colors[0].values())) == 8
    expect(dashboard.panel("Decode speed").locator(".legend .named").last).to_have_text("492 others")


def test_a_table_is_sorted_paged_and_searched_by_keyboard_and_a_refresh_keeps_that(url, new_tab):
    dashboard = new_tab(url).open("admin", section="budgets")
    page, table = dashboard.page, dashboard.panel("Budgets")
    expect(table).to_contain_text("1 to 20 of 5,000")
    table.get_by_role("button", name="Tenant").press("Enter")
    page.keyboard.press("Enter")
    assert dashboard.column("Budgets", "Tenant")[:2] == ["team-4999", "team-4998"]
    table.get_by_role("button", name="Next").press("Enter")
    assert dashboard.column("Budgets", "Tenant")[0] == "team-4979"

    table.get_by_role("searchbox").focus()
    page.keyboard.type("m-123")
    shown = table.locator("table").element_handle()
    dashboard.refresh()
    page.wait_for_function("table => !table.isConnected", arg=shown)
    page.keyboard.type("4")
    assert dashboard.column("Budgets", "Tenant") == ["team-1234"]
