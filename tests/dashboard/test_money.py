"""Money on the pages is the statement's, whatever the browser's zone."""

import csv
from collections import Counter
from decimal import Decimal

import httpx
import pytest
from playwright.sync_api import expect

from tests.dashboard.ledgers import DAY, api_over
from tests.support.books import Books, call, price

CLOUD = {"provider": "cloud", "model": "large"}


def bought(tenant, euros, ended_at, **fields):
    return call(tenant=tenant, input_tokens=int(Decimal(euros) * 10**6), ended_at=ended_at, **CLOUD, **fields)


def ran(tenant, since, until):
    times = {"sent_at": f"2026-12-10T{since}:00Z", "ended_at": f"2026-12-10T{until}:00Z"}
    return call(tenant=tenant, job="chat", input_tokens=10, output_tokens=10, **times)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """In Budapest, a month begins at 23:00 UTC. November is closed, and a call of 2.00 came after that."""
    books = Books(tmp_path_factory.mktemp("data"), billing={"currency": "EUR", "timezone": "Europe/Budapest"})
    hours = {"valid_from": "2026-12-10T10:00:00Z", "valid_until": "2026-12-10T12:00:00Z"}
    books.store(
        price(per_million_input="1", **CLOUD),
        {"type": "node_cost", "node": "gpu-1", "gpus": 2, "per_gpu_hour": "4.40", **hours},
        {"type": "markup", "tenant": "globex", "percent": "10", "valid_from": "2026-01-01T00:00:00Z"},
        {
            "type": "adjustment",
            "entry": "outage",
            "month": "2026-12",
            "tenant": "acme",
            "amount": "-5",
            "reason": "Down",
        },
        bought("acme", "100", "2026-11-30T22:30:00Z"),
        bought("acme", "20", "2026-11-30T23:30:00Z", job="review", user="ana", tags={"project": "atlas"}),
        bought("acme", "3", "2026-12-31T22:30:00Z", job="review", user="bo", tags={"project": "borea"}),
        bought("acme", "400", "2026-12-31T23:30:00Z"),
        call(job="review", provider="cloud", model="new", input_tokens=5),
        # Rounded alone, each of these would be 0.33. The statement deals out their total of 1.00.
        *(bought(tenant, "0.333333", "2026-12-05T12:00:00Z") for tenant in ("t1", "t2", "t3")),
        ran("acme", "10:00", "10:30"),
        ran("globex", "11:00", "11:15"),
        call(tenant="initech", job="draft", node="laptop", model="tiny", input_tokens=10),
    )
    with api_over(books) as url:
        httpx.post(f"{url}/v1/closings", json={"month": "2026-11"}, timeout=60).raise_for_status()
        books.store(bought("acme", "2", "2026-11-15T12:00:00Z"))
        yield url


def euros(amount):
    return f"€{Decimal(amount):,.2f}"


def downloaded(dashboard):
    with dashboard.page.expect_download() as download:
        dashboard.page.get_by_role("button", name="Download").click()
    text = download.value.path().read_text(encoding="utf-8-sig")
    return download.value.suggested_filename, list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "UTC", "Pacific/Kiritimati"])
def test_the_page_the_api_and_the_file_agree(url, new_tab, zone):
    dashboard = new_tab(url, timezone_id=zone).open("cost", since="2026-12-01", until="2027-01-01", format="csv")
    expect(dashboard.page.locator(".notice")).to_contain_text("December 2026, in Europe/Budapest, is open")
    shown = {row["Tenant"]: row["Amount due"].split(" | ")[0] for row in dashboard.rows("Amounts due")}
    # 23 for the cloud, 4.40 for half an hour of two GPUs, a credit of 5, and November's 2.
    assert (shown["acme"], shown["globex"], shown.pop("initech")) == ("€24.40", "€2.42", "no price")

    stated = httpx.get(f"{url}/v1/statement?month=2026-12&by=tenant", timeout=60).json()
    assert shown == {row["tenant"]: euros(row["amount_due"]) for row in stated["data"] if float(row["amount_due"])}
    in_file = Counter()
    for line in downloaded(dashboard)[1]:
        in_file[line["tenant"]] += Decimal(line["amount_due"])
    assert shown == {tenant: euros(amount) for tenant, amount in in_file.items() if amount}
    assert dashboard.tile("Amount due").inner_text() == euros(stated["total"]["amount_due"]) == "€27.82"
    assert euros(in_file.total()) == "€27.82"
    assert [dashboard.tile(name).inner_text() for name in ("GPU cost", "Of which idle")] == ["€17.60", "€11.00"]

    chart = dashboard.panel("Charges by model")
    chart.locator(".surface").focus()
    for key, day in (("Home", "Tue, Dec 1"), ("End", "Thu, Dec 31")):
        dashboard.page.keyboard.press(key)
        expect(chart.locator(".tooltip")).to_have_text(f"{day}cloud/large{'€20.00' if key == 'Home' else '€3.00'}")

    dashboard.panel("Amounts due").get_by_role("link", name="acme").click()
    assert [dashboard.loaded().tile(name).inner_text() for name in ("Amount due", "The month before")] == [
        "€24.40",
        "€100.00",
    ]
    why = httpx.get(f"{url}/v1/explain?month=2026-12&tenant=acme", timeout=60).json()["total"]
    causes = [why[name] for name in ("month_before", "volume", "mix", "rate", "adjustments", "corrections")]
    amounts = [Decimal(text.replace("€", "").replace(",", "")) for text in dashboard.column("Why it differs", "Amount")]
    assert (amounts, sum(amounts)) == ([Decimal(cause) for cause in causes if float(cause)], Decimal("24.40"))
    assert [(row["User"], row["Amount due"]) for row in dashboard.rows("Users")][:2] == [
        ("ana", "€20.00"),
        ("bo", "€3.00"),
    ]
    assert dashboard.rows("Tags")[0]["Tag project"] == "atlas"


def test_the_file_is_the_month_and_the_tenant_on_the_page(url, new_tab):
    dashboard = new_tab(url).open("cost")
    dashboard.page.get_by_label("Month").select_option("2026-12")
    dashboard.loaded().page.get_by_label("Format").select_option("csv")
    dashboard.page.get_by_label("Tenant", exact=True).select_option("globex")
    name, lines = downloaded(dashboard.loaded())
    assert name == "fleetmeter-2026-12-globex.csv"
    assert {(line["month"], line["tenant"]) for line in lines} == {("2026-12", "globex")}


def test_a_closed_month_keeps_its_total_and_shows_its_correction(url, new_tab):
    dashboard = new_tab(url).open("cost", month="2026-11")
    assert dashboard.tile("Amount due").inner_text() == "€100.00"
    expect(dashboard.page.locator(".notice")).to_contain_text("is closed")
    [correction] = dashboard.rows("Corrections and adjustments")
    assert (correction["What"], correction["Amount"]) == ("Correction, due in December 2026: cloud/large", "+€2.00")


def test_a_node_shows_its_rate_its_hours_and_each_tenants_share(url, new_tab):
    dashboard = new_tab(url).open("cost", month="2026-12")
    [node] = dashboard.rows("Nodes")
    assert [node[head] for head in ("Per GPU-hour", "GPU-hours", "Total", "Idle")] == ["€4.40", "4", "€17.60", "€11.00"]
    assert node["Tenants' shares"].startswith("acme | €4.40 | globex | €2.20")
    dashboard.panel("Nodes").get_by_role("link", name="gpu-1").click()
    shares = {
        row["Tenant"]: (row["GPU cost"], row["Share of the node"]) for row in dashboard.loaded().rows("Who used it")
    }
    assert (shares["acme"], shares["globex"]) == (("€4.40", "25%"), ("€2.20", "12.5%"))


def test_calls_with_no_price_are_not_shown_as_free(url, new_tab):
    dashboard = new_tab(url).open("cost", month="2026-12")
    jobs = {(row["Tenant"], row["Job"]): row["Amount due"] for row in dashboard.rows("Jobs")}
    assert jobs["initech", "draft"] == "no price"
    assert jobs["acme", "review"] == "€23.00 | 1 call with no price"
    assert jobs["acme", "chat"] == "€4.40 | no price; at GPU cost"
    assert dashboard.open("cost", month="2026-12", model="tiny").tile("Amount due").inner_text() == "no price"


def test_a_pages_panels_agree_while_calls_keep_coming(tmp_path, new_tab):
    def after_one_more_call(route):
        books.store(bought("acme", "1", "2026-12-05T12:00:00Z", job="review"))
        route.continue_()

    books = Books(tmp_path, billing={"currency": "EUR"})
    books.store(price(per_million_input="1", **CLOUD), bought("acme", "100", "2026-12-05T12:00:00Z", job="review"))
    with api_over(books) as url:
        dashboard = new_tab(url)
        dashboard.page.route("**/v1/statement?*", after_one_more_call)
        dashboard.open("cost", month="2026-12")
        assert books.value("SELECT sum(cost) FROM calls") > 101
        assert dashboard.tile("Amount due").inner_text() == "€101.00"
        assert dashboard.column("Jobs", "Amount due") == ["€101.00"]
        dashboard.page.close()


def test_retries_with_no_price_are_not_shown_as_free(tmp_path, new_tab):
    books, unpriced = Books(tmp_path), {"provider": "cloud", "model": "new", "input_tokens": 5}
    books.store(
        call(id="first", outcome="error", sent_at="2026-12-01T09:59:59Z", **unpriced),
        call(retry_of="first", sent_at="2026-12-01T10:00:01Z", ended_at="2026-12-01T10:00:02Z", **unpriced),
    )
    with api_over(books) as url:
        dashboard = new_tab(url).open("capacity", **DAY)
        [wasted] = dashboard.column("Retries", "Charges wasted")
        assert not any(map(str.isdigit, wasted))
        dashboard.page.close()
