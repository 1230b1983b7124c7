import io
import random
from decimal import ROUND_HALF_UP, Decimal

import openpyxl
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetmeter_control.operations import months
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.reports.statements import unstated
from fleetmeter_warehouse.reports.statements.cents import in_proportion
from tests.support.books import Books, call, price
from tests.support.statements import (
    close,
    columns,
    compact_each,
    exported,
    node_cost,
    ran,
    rows_of,
    total,
    two_tenants,
    with_billing,
)

FORMATS = ("csv", "xlsx", "parquet", "focus", "json")
OCTOBER = "2026-10-05T10:00:00Z"
CLAUDE = {"provider": "anthropic", "model": "claude"}


def cents(amount):
    return (amount or Decimal(0)).quantize(Decimal("0.01"), ROUND_HALF_UP)


def test_idle_is_its_own_line_or_shared_among_the_users_of_its_node(books):
    spare = node_cost("2026-10-01T10:00", "2026-10-01T11:00", "1", node="spare")
    books.store(*two_tenants(), spare, price(per_million_output="2"))
    shown = ("line", "tenant", "gpu_seconds", "charges", "allocated_gpu_cost", "of_which_idle")
    assert columns(rows_of(books, "2026-10"), *shown) == [
        ("usage", "a", "1350.000000", "0.20", "1.65", "0.00"),
        ("usage", "b", "1350.000000", "1.80", "1.65", "0.00"),
        ("idle", "", "8100.000000", "0.00", "6.50", "6.50"),
    ]
    assert columns(rows_of(books, "2026-10", idle="share"), *shown) == [
        ("usage", "a", "1350.000000", "0.20", "4.40", "2.75"),
        ("usage", "b", "1350.000000", "1.80", "4.40", "2.75"),
        ("idle", "", "", "0.00", "1.00", "1.00"),
    ]


def test_cache_writes_have_their_own_rate_and_the_month_is_the_billing_zones(tmp_path):
    books = Books(tmp_path, billing={"timezone": "Europe/Budapest", "currency": "EUR"})
    tokens = {"input_tokens": 6 + 159_217, "cache_write_tokens": 159_217, "output_tokens": 2_745}
    rates = {"per_million_input": "5", "per_million_cache_write": "6.25", "per_million_output": "25"}
    books.store(price(**CLAUDE, **rates), call(**CLAUDE, **tokens, ended_at="2026-12-31T23:30:00Z"))
    assert books.value("SELECT cost FROM calls") == Decimal("1.06376125")
    assert rows_of(books, "2026-12") == []
    assert columns(rows_of(books, "2027-01"), "charges", "currency") == [("1.06", "EUR")]
    assert total(rows_of(books, "2027-01", "focus"), "ListCost") == Decimal("1.06376125")


def test_a_call_across_the_months_end_has_gpu_cost_in_both(books):
    times = "2026-10-31T23:30", "2026-11-01T01:00"
    books.store(node_cost(*times), ran("a", *times))
    compact_each(books)
    assert columns(rows_of(books, "2026-10")[:1], "calls", "allocated_gpu_cost") == [("0", "2.20")]
    assert columns(rows_of(books, "2026-11"), "calls", "allocated_gpu_cost") == [("1", "4.40")]


def test_cents_add_up_to_the_total_and_to_each_tenants(books):
    models = [f"m{number}" for number in range(10)]
    books.store(
        *(price(model=model, per_million_output="4000") for model in models),
        *(call(tenant=tenant, model=model, output_tokens=1, ended_at=OCTOBER) for tenant in "abc" for model in models),
    )
    rows = rows_of(books, "2026-10")
    assert [total([row for row in rows if row["tenant"] == name], "charges") for name in "abc"] == [Decimal("0.04")] * 3


@given(st.integers(0, 10**20), st.lists(st.integers(1, 10**15), min_size=1, max_size=9))
def test_shares_add_up_and_are_each_within_one_unit(whole, weights):
    shares = in_proportion(whole, dict(enumerate(weights)))
    assert sum(shares.values()) == whole
    assert all(abs(shares[key] * sum(weights) - whole * weight) < sum(weights) for key, weight in enumerate(weights))


def test_unpriced_calls_and_estimated_tokens_show(books):
    guessed = call(ended_at=OCTOBER, input_tokens=7, output_tokens=3, tokens_estimated=True)
    books.store(call(**CLAUDE, ended_at=OCTOBER), guessed, call(ended_at=OCTOBER, output_tokens=100))
    assert columns(rows_of(books, "2026-10"), "model", "unpriced_calls", "estimated_calls", "estimated_tokens") == [
        ("claude", "1", "0", "0"),
        ("smol", "0", "1", "10"),
    ]


def test_names_stay_text_and_amounts_are_numbers(books):
    names = ["=1+1", "{=1+1}", "https://example.com", "<r>&</r>"]
    books.store(
        price(per_million_output="2"), *(call(tenant=name, ended_at=OCTOBER, output_tokens=10**6) for name in names)
    )
    assert "'=1+1" in {row["tenant"] for row in rows_of(books, "2026-10")}
    assert "'=1+1" in {row["BillingAccountId"] for row in rows_of(books, "2026-10", "focus")}
    parquet = pq.read_table(io.BytesIO(exported(books, "2026-10", "parquet")))
    assert (parquet["tenant"].to_pylist(), parquet["charges"].to_pylist()) == (sorted(names), [Decimal("2.00")] * 4)
    book = openpyxl.load_workbook(io.BytesIO(exported(books, "2026-10", "xlsx")), data_only=True)
    assert book.sheetnames == ["Summary", "Detail", "Prices"]
    for sheet in book:
        cells = [cell for row in sheet.iter_rows() for cell in row if cell.value in names]
        assert [(cell.data_type, cell.hyperlink) for cell in cells] == [("s", None)] * 4
    assert [row[:2] for row in book["Summary"].iter_rows(8, 9, values_only=True)] == [("{=1+1}", 2), ("Total", 8)]


def test_a_closed_month_exports_the_same_whatever_happens(tmp_path):
    books = Books(tmp_path)
    books.store(*two_tenants(), price(per_million_output="2"))
    draft = exported(books, "2026-10")
    close(books, "2026-10")

    def files(books):
        return [exported(books, "2026-10", name, idle) for name in FORMATS for idle in ("line", "share")]

    closed = files(books)
    assert closed[0] == draft
    books.store(ran("late", "2026-10-01T10:00", "2026-10-01T11:00"), price(per_million_output="3"))
    books.store(node_cost("2026-10-01T10:00", per_gpu_hour="9"))
    moved = with_billing(books, timezone="Asia/Tokyo", currency="JPY", issuer="Another")
    close(moved, "2026-09")
    close(moved, "2026-11")
    assert files(moved) == closed


def test_late_calls_and_new_prices_are_corrections_in_the_next_open_month(books):
    books.store(*two_tenants(), price(per_million_output="2"))
    close(books, "2026-10")
    close(books, "2026-11")
    compact_each(books)
    assert rows_of(books, "2026-12") == []
    books.store(ran("c", "2026-10-01T11:00", "2026-10-01T11:30"), price(tenant="b", per_million_output="1"))
    assert columns(
        rows_of(books, "2026-12"), "line", "corrects", "tenant", "calls", "charges", "allocated_gpu_cost"
    ) == [
        ("correction", "2026-10", "b", "0", "-0.90", "0.00"),
        ("correction", "2026-10", "c", "1", "0.00", "2.20"),
        ("correction", "2026-10", "", "0", "0.00", "-2.20"),
    ]
    assert rows_of(books, "2026-11") == rows_of(books, "2027-01") == []
    close(books, "2026-12")
    assert rows_of(books, "2027-01") == []


def test_an_undone_import_is_taken_back_however_large(books):
    books.store(price(per_million_output="1000"), call(ended_at=OCTOBER, output_tokens=10**12, import_id="mistake"))
    close(books, "2026-10")
    books.store({"type": "void", "import_id": "mistake"})
    assert columns(rows_of(books, "2026-10"), "calls", "charges") == [("1", "1000000000.00")]
    assert columns(rows_of(books, "2026-11"), "calls", "charges") == [("-1", "-1000000000.00")]


def test_an_untouched_closed_month_is_not_added_up_again(books, monkeypatch):
    books.store(*two_tenants())
    close(books, "2026-10")
    tallied, tally = [], unstated.tally
    monkeypatch.setattr(unstated, "tally", lambda reader, book: tallied.append(book.period) or tally(reader, book))
    rows_of(books, "2026-11")
    assert [period.since.month for period in tallied] == [11]


@pytest.mark.parametrize("seed", range(2))
def test_statements_always_sum_to_the_ledger(books, seed):
    chance, months = random.Random(seed), ["2026-09", "2026-10", "2026-11"]

    def events():
        for _ in range(8):
            hour = f"{chance.choice(months)}-01T10"
            names = {"model": chance.choice("xy"), "output_tokens": chance.randrange(9999)}
            yield ran(
                chance.choice("abc"), f"{hour}:{chance.randint(10, 29)}", f"{hour}:{chance.randint(30, 59)}", **names
            )
        yield price(model=chance.choice("xy"), per_million_output=f"{chance.random() * 9:.3f}")
        month = chance.choice(months)
        yield node_cost(f"{month}-01T10:00", f"{month}-01T11:07", f"{chance.random():.3f}")

    for month in chance.sample(months, 3):
        books.store(*events())
        close(books, month)
    books.store(*events())
    charges = dict(books.rows("SELECT strftime(ended_at, '%Y-%m'), sum(cost) FROM calls GROUP BY 1"))
    bills = dict(books.rows("SELECT strftime(day, '%Y-%m'), sum(cost) FROM gpu_cost GROUP BY 1"))
    for idle in ("line", "share"):
        rows = [row for month in (*months, "2026-12") for row in rows_of(books, month, idle=idle)]
        assert total(rows, "calls") == 32
        for month in months:
            own = [row for row in rows if (row["corrects"] or row["month"]) == month]
            assert total(own, "charges") == cents(charges.get(month))
            assert total(own, "allocated_gpu_cost") == cents(bills.get(month))


def test_a_change_of_zone_loses_and_doubles_no_call(tmp_path):
    books = Books(tmp_path)
    books.store(*(call(ended_at=f"2026-{time}:00:00Z") for time in ("09-30T23", "10-01T01", "10-31T23", "11-01T01")))
    close(books, "2026-10")
    for zone in ("Asia/Tokyo", "America/Chicago"):
        moved = with_billing(books, timezone=zone)
        assert [total(rows_of(moved, month), "calls") for month in ("2026-09", "2026-10", "2026-11")] == [1, 2, 1]


@pytest.mark.parametrize("losing_month", ["2026-10", "2026-11"])
def test_of_two_closings_at_once_only_one_is_stored(books, monkeypatch, losing_month):
    books.store(call(ended_at=OCTOBER))

    def let_another_close(*arguments):
        monkeypatch.undo()
        close(books, "2026-10")
        books.store(call(ended_at=OCTOBER))
        return []

    # This runs between drawing the statement up and storing it.
    monkeypatch.setattr(months, "doubts", let_another_close)
    with pytest.raises(FleetmeterError, match="Another closing was stored meanwhile"):
        close(books, losing_month)
    assert columns(rows_of(books, "2026-10"), "line", "calls") == [("usage", "1")]
    assert columns(rows_of(books, "2026-11"), "line", "calls") == [("correction", "1")]
