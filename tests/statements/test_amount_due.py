"""What is due, by each rule, and how finance corrects it."""

import io
import json
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from tests.query.fleet import client_of
from tests.support.books import Books, call, mint_key, price
from tests.support.statements import (
    close,
    columns,
    exported,
    node_cost,
    ran,
    rows_of,
    total,
    two_tenants,
    with_billing,
)

CLAUDE = {"provider": "anthropic", "model": "claude"}
START = "2026-10-01T00:00:00Z"


def markup(tenant, percent, valid_from=START):
    return {"type": "markup", "tenant": tenant, "percent": percent, "valid_from": valid_from}


def cost_center(tenant, name, valid_from=START):
    return {"type": "cost_center", "tenant": tenant, "cost_center": name, "valid_from": valid_from}


def due(books, month, **options):
    rows = rows_of(books, month, **options)
    tenants = sorted({row["tenant"] for row in rows} - {""})
    return {name: str(total([row for row in rows if row["tenant"] == name], "amount_due")) for name in tenants}


@pytest.mark.parametrize(
    ("billing", "amounts"),
    [
        pytest.param({}, {"a": "1.65", "b": "1.80"}, id="a price wins, and without one the GPU cost"),
        pytest.param({"local_calls": "gpu-cost"}, {"a": "1.65", "b": "1.65"}, id="all by GPU cost"),
        pytest.param({"local_calls": "price"}, {"a": "0.00", "b": "1.80"}, id="all by price"),
        pytest.param({"idle": "share"}, {"a": "4.40", "b": "1.80"}, id="idle cost is due with the GPU cost"),
    ],
)
def test_a_month_keeps_the_rule_for_local_calls_that_it_was_closed_under(tmp_path, billing, amounts):
    books = with_billing(Books(tmp_path), **billing)
    books.store(*two_tenants(), price(tenant="b", per_million_output="2"))
    close(books, "2026-10")
    with_billing(books, local_calls="auto" if billing else "price", idle="line")
    books.store(ran("a", "2026-10-02T10:00", "2026-10-02T10:01"))
    assert due(books, "2026-10") == amounts
    assert due(books, "2026-11") == {"a": "0.00"}
    stored = books.rows("SELECT tenant, sum(amount_due) FROM statements WHERE tenant > '' GROUP BY ALL")
    assert dict(stored) == {tenant: Decimal(amount) for tenant, amount in amounts.items()}
    assert books.value("SELECT sum(allocated_gpu_cost) FROM statements") == Decimal("8.80")


def test_terms_that_change_within_a_month_go_by_each_calls_end(books):
    books.store(
        node_cost("2026-10-01T00:00", "2026-11-02T00:00", "1"),
        *(ran("a", f"2026-10-{day}T10:00", f"2026-10-{day}T12:00", output_tokens=10**6) for day in ("05", "12", "20")),
        markup("a", "50", "2026-10-10T00:00:00Z"),
        price(per_million_output="7", valid_from="2026-10-15T00:00:00Z"),
    )
    shown = ("due_at_price", "due_at_gpu_cost", "markup", "amount_due", "charges", "allocated_gpu_cost")
    assert columns(rows_of(books, "2026-10")[:1], *shown) == [("7.00", "4.00", "4.50", "15.50", "7.00", "6.00")]


def test_a_call_that_ends_after_the_month_at_a_new_price_is_due_once(books):
    times = "2026-10-31T23:00", "2026-11-01T01:00"
    books.store(node_cost(*times), ran("a", *times, output_tokens=10**6))
    books.store(price(per_million_output="7", valid_from="2026-11-01T00:00:00Z"))
    assert (due(books, "2026-10"), due(books, "2026-11")) == ({"a": "0.00"}, {"a": "7.00"})


def test_an_adjustment_is_replaced_and_undone_also_after_closing(cli, books):
    books.store(*two_tenants())
    cli("adjust --month 2026-10 --tenant a --amount -1 --entry outage --reason Outage")
    assert "nothing changed" in cli("adjust --month 2026-10 --tenant a --amount -1 --entry outage --reason Outage")
    cli("adjust --month 2026-10 --shared --amount 0.05 --entry rent --reason Rent")
    assert due(books, "2026-10") == {"a": "0.68", "b": "1.67"}
    close(books, "2026-10")

    assert "correction on the statement for 2026-11" in cli("adjust --undo outage --reason Mistake")
    cli("adjust --month 2026-10 --shared --amount 10 --entry rent --reason Rent")
    assert columns(rows_of(books, "2026-11"), "corrects", "tenant", "amount_due", "reason") == [
        ("2026-10", "a", "1.00", "Outage"),
        ("2026-10", "a", "4.97", "Rent"),
        ("2026-10", "b", "4.98", "Rent"),
    ]
    assert columns(cli.rows("adjust"), "entry", "amount") == [("rent", "10.00")]
    undone = cli.rows("audit --type adjustment --search Mistake")
    assert [(json.loads(row["before"])["amount"], bool(row["actor"])) for row in undone] == [("-1", True)]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("adjust --month 2026-10 --tenant a --amount 5", "needs --month, --amount and --reason"),
        ("adjust --month 2026-10 --amount 5 --reason r", "either a tenant or shared"),
        ("adjust --month 2026-10 --tenant a --shared --amount 5 --reason r", "either a tenant or shared"),
        ("adjust --month October --tenant a --amount 5 --reason r", "'October' is not a month"),
        ("adjust --month 2026-10 --tenant a --amount 5.001 --reason r", "has 2 decimal places"),
        ("adjust --month 2026-10 --tenant a --amount 1,200 --reason r", "amount"),
        ("adjust --month 2026-10 --tenant a --amount NaN --reason r", "amount"),
        ("adjust --month 2026-10 --tenant a --amount -1e30 --reason r", "less than 1,000,000,000,000"),
        ("adjust --undo nothing", "No adjustment is named 'nothing'"),
        ("tenant a --markup -101", "from -100 to 10,000"),
        ("tenant a --markup 5 --from soon", "'soon' is not a date"),
        ("tenant a --from 2026-10-01", "--from goes with"),
    ],
)
def test_bad_input_names_its_cause_and_stores_nothing(cli, books, command, cause):
    assert cause in cli.error(*command.split())
    assert books.rows("SELECT type FROM audit") == [("billing",)]


def test_a_markup_and_a_cost_center_are_corrections_that_can_be_taken_back(cli, books):
    books.store(*two_tenants())
    books.store(ran("a", "2026-10-01T11:00", "2026-10-01T11:30", user="dee"))
    close(books, "2026-10")
    by_user = exported(books, "2026-10", by=["user"])
    cli("tenant a --cost-center research")
    assert rows_of(books, "2026-11") == []

    assert "2026-10 is a correction" in cli("tenant a --markup 20 --cost-center research --from 2026-10-01")
    assert set(columns(rows_of(books, "2026-11"), "cost_center", "amount_due")) == {("research", "4.62"), ("", "-3.85")}
    assert exported(books, "2026-10", by=["user"]) == by_user
    cli("tenant a --markup 0 --cost-center '' --from 2026-10-01")
    assert rows_of(books, "2026-11") == []


def test_a_lines_parts_add_up_to_its_amount_due(books):
    calls = (call(**CLAUDE, user=user, output_tokens=333, ended_at=START) for user in "xyz")
    books.store(*calls, price(**CLAUDE, per_million_output="1000"), markup("acme", "-12.5"))
    books.store({"type": "adjustment", "entry": "fee", "month": "2026-10", "tenant": "acme", "amount": "2"})
    rows = rows_of(books, "2026-10", by=["user"])
    assert total(rows, "amount_due") == Decimal("2.88")
    assert [row["user"] for row in rows] == ["x", "y", "z", ""]
    assert all(abs(Decimal(row["amount_due"]) - Decimal("0.2914")) < Decimal("0.015") for row in rows[:3])


@pytest.mark.parametrize(("currency", "amounts"), [("JPY", ["250", "-5"]), ("KWD", ["249.570", "-5.000"])])
def test_amounts_are_in_the_currencys_own_minor_unit(cli, currency, amounts):
    books = with_billing(cli.books, currency=currency)
    books.store(call(**CLAUDE, output_tokens=10**6, ended_at=START), price(**CLAUDE, per_million_output="249.57"))
    cli("adjust --month 2026-10 --tenant acme --amount -5 --reason Credit")
    assert [row["amount_due"] for row in rows_of(books, "2026-10")] == amounts
    assert [row["amount_due"] for row in cli.rows("export --month 2026-10")] == amounts
    assert [row["BilledCost"] for row in rows_of(books, "2026-10", "focus")] == amounts
    stored = pq.read_table(io.BytesIO(exported(books, "2026-10", "parquet")))["amount_due"]
    assert list(map(str, stored.to_pylist())) == amounts
    assert cli.rows("statement --month 2026-10")[0]["adjustments"] == amounts[1]


def test_a_month_that_was_closed_in_cents_is_corrected_in_whole_yen(books):
    books.store(call(**CLAUDE, output_tokens=10**6, ended_at=START), price(**CLAUDE, per_million_output="249.57"))
    close(books, "2026-10")
    with_billing(books, currency="JPY")
    books.store(call(**CLAUDE, output_tokens=10**6, ended_at=START))
    assert (due(books, "2026-10"), due(books, "2026-11")) == ({"acme": "249.57"}, {"acme": "250"})


def test_control_characters_in_a_name_stay_harmless_text(books):
    name = "m\0\x1b[2J"
    books.store(call(tenant=name, model=name, ended_at=START, output_tokens=1), cost_center(name, name))
    books.store(markup(name, "1", "2026-10-02T00:00:00Z"))
    for file_format in ("csv", "focus"):
        text = exported(books, "2026-10", file_format).decode()
        assert r"m\u0000\u001b[2J" in text
        assert not {"\0", "\x1b"} & set(text)


def test_every_report_groups_and_filters_by_the_cost_center_at_each_calls_end(cli, books):
    books.store(*two_tenants(), *two_tenants("2026-10-20"), ran("c", "2026-10-20T11:00", "2026-10-20T11:30"))
    books.store(cost_center("a", "r&d"), cost_center("b", "r&d"), cost_center("b", "o'ps", "2026-10-20T10:40:00Z"))
    expected = [("o'ps", 1), ("r&d", 3), (None, 1)]
    assert columns(cli.rows("usage --by cost_center"), "cost_center", "calls") == expected
    assert columns(cli.rows("statement --month 2026-10 --by cost_center"), "cost_center", "calls") == expected
    assert columns(cli.rows("gpus --explain --by cost_center"), "cost_center", "calls") == expected
    assert [Decimal(row["busy_cost"]) for row in cli.rows("gpus --by tenant --cost-center r&d")] == [
        Decimal("3.30"),
        Decimal("1.65"),
    ]
    assert columns(cli.rows("usage --by tenant --cost-center ''"), "tenant", "calls") == [("c", 1)]
    assert len(books.rows("FROM cost_centers")) == 3
    with client_of(books) as api:
        days = api.get("/v1/usage", params={"by": "", "bucket": "month", "cost_center": "r&d"}).json()["data"]
        assert columns(days, "calls") == [(3,)]
        assert columns(api.get("/v1/calls", params={"cost_center": "o'ps"}).json()["data"], "tenant") == [("b",)]
        retries = api.get("/v1/retries?by=cost_center&since=2026-10-01").json()["data"]
        assert set(columns(retries, "cost_center", "calls")) == set(expected)


def test_the_route_has_all_that_a_dashboard_shows_and_a_tenant_sees_only_its_own(books):
    (finance, finance_secret), (tenant, tenant_secret) = mint_key("finance"), mint_key("tenant", tenant="a")
    books.store(finance, tenant, *two_tenants())
    with client_of(books) as api:
        api.headers["Authorization"] = f"Bearer {finance_secret}"
        assert api.post("/v1/closings", json={"month": "2026-10"}).json()["statement"]["closed"]
        for name, amount in (("a", "-1"), ("b", "7")):
            body = {"month": "2026-10", "tenant": name, "amount": amount, "reason": "Agreed"}
            assert api.post("/v1/adjustments", json=body).json()["stated_in"] == "2026-11"
        assert api.get("/v1/statement?month=2026-01&by=").json()["data"] == []
        assert api.put("/v1/cost-centers/a", json={"cost_center": "research"}).status_code == 200
        october = api.get("/v1/statement?month=2026-10").json()
        assert (october["closed"], october["total"]["amount_due"]) == (True, "3.30")

        api.headers["Authorization"] = f"Bearer {tenant_secret}"
        november = api.get("/v1/statement?month=2026-11").json()
        assert (november["closed"], november["corrects"], november["total"]["amount_due"]) == (
            False,
            ["2026-10"],
            "-1.00",
        )
        assert columns(november["data"], "tenant", "amount_due", "of_which_corrections") == [("a", "-1.00", "-1.00")]
        assert columns(november["changes"], "tenant", "reason") == [("a", "Agreed")]
        assert api.post("/v1/adjustments", json=body).status_code == 403
        assert api.get("/v1/adjustments").status_code == 403
