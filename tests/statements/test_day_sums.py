"""Stored sums change how soon a statement comes, and nothing in it."""

import random
from datetime import timedelta

import pyarrow as pa
import pytest

from fleetmeter_streams import day_sums
from fleetmeter_streams.day_sums import DaySums, stored_sums, wrong_day_sums
from fleetmeter_streams.retention import Retention
from fleetmeter_warehouse.ledger import Change
from fleetmeter_warehouse.reports.statements.day_query import DayQuery
from fleetmeter_warehouse.reports.statements.statement import statement
from tests.support.books import call, price, utc
from tests.support.statements import close, compact_each, exported, node_cost, ran, reader_of, two_tenants, with_billing

# In Tokyo, November starts at 15:00 on the second of these days.
START = utc("2026-10-30T00:00")


@pytest.fixture(autouse=True)
def every_day_is_busy(monkeypatch):
    monkeypatch.setattr(day_sums, "DAY_CALLS_MIN", 1)


def calls(chance):
    for _ in range(300):
        sent_at = START + timedelta(hours=chance.choice([14, 23, 38, 47, 55, 80]), minutes=chance.uniform(30, 70))
        cloud = {"provider": "cloud", "quantities": chance.choice([None, {"web_searches": 2}])}
        yield call(
            **chance.choice([{}, {"model": "wide"}, cloud]),
            tenant=chance.choice("abc"),
            node=chance.choice(["gpu-1", "gpu-2"]),
            sent_at=sent_at,
            ended_at=sent_at + timedelta(seconds=chance.uniform(1, 900)),
            input_tokens=chance.randrange(2000),
            output_tokens=chance.randrange(500),
            tokens_estimated=chance.random() < 0.1,
        )


def lines(books):
    with reader_of(books) as reader:
        return [statement(reader, month).closing.lines for month in ("2026-10", "2026-11")]


def store_sums(books):
    books.step.settle()
    while DaySums(books.ledger).work(at_once=True):
        pass


def test_statements_are_the_same_to_the_last_digit_and_a_change_spoils_only_its_own_days(books, monkeypatch):
    with_billing(books, timezone="Asia/Tokyo")
    tiers = [{"above_input_tokens": 1000, "multiplier": "2"}, {"hours": "14:50-23:50", "multiplier": "0.5"}]
    fees = {"other_rates": {"per_thousand_web_searches": "10"}}
    other_provider = {"provider": "acme-gpu", "locality": "local"}
    wide = {"type": "server_gpus", "node": "gpu-2", "model": "wide", "head": "gpu-1", "gpus": 1}
    books.store(
        node_cost("2026-10-30T00:00", "2026-11-03T00:00", "1.23456789"),
        node_cost("2026-10-30T00:00", "2026-11-03T00:00", None, node="gpu-2", per_month="1000", gpus=3),
        wide | {"valid_from": "2026-10-31T00:00:00Z"},
        price(provider="cloud", per_million_input="1.1", per_million_output="7", tiers=tiers, **fees),
        price(provider="cloud", per_million_input="3", valid_from="2026-10-31T23:55:00Z", **fees),
        *calls(random.Random(1)),
        *(it | other_provider for it in calls(random.Random(2)) if it["sent_at"].day == 2),
    )
    compact_each(books)
    found, stored_rows = [], DayQuery.stored_rows
    monkeypatch.setattr(DayQuery, "stored_rows", lambda *given: found.append(stored_rows(*given)) or found[-1])

    def check(*, days_missing):
        found.clear()
        with_sums = lines(books)
        assert (sum(rows is None for rows in found), len(found)) == (days_missing, 10)
        with monkeypatch.context() as patch:
            patch.setattr(DayQuery, "stored_rows", lambda *given: None)
            assert lines(books) == with_sums

    store_sums(books)
    check(days_missing=1)
    books.store({"type": "markup", "tenant": "a", "percent": "10", "valid_from": "2026-11-01T07:50:00Z"})
    check(days_missing=3)
    books.store(price(per_second="0.01", valid_from="2026-10-30T23:50:00Z"))
    store_sums(books)
    books.store({"type": "markup", "tenant": "b", "percent": "-5", "valid_from": "2026-10-30T14:50:00Z"})
    check(days_missing=4)
    assert not list(wrong_day_sums(books.ledger, None))


def test_no_change_lets_sums_that_were_stored_before_it_answer(cli, books, monkeypatch):
    books.store(price(per_million_output="1"), *two_tenants(), call(ended_at="2026-10-01T11:00:00Z", import_id="log"))
    changes = [
        lambda: books.store(ran("b", "2026-10-01T10:00", "2026-10-01T10:05", output_tokens=7)),
        lambda: books.store({"type": "void", "import_id": "log"}),
        lambda: books.store(price(per_million_output="2")),
        lambda: books.store(node_cost("2026-10-01T10:00", "2026-10-01T12:00", "5")),
        lambda: cli("reassign --tenant a --to b --reason merger"),
        lambda: with_billing(books, timezone="Pacific/Pago_Pago"),
    ]
    for change in changes:
        compact_each(books)
        store_sums(books)
        assert len(stored_sums(books.snapshot())) == 2
        before = lines(books)
        with monkeypatch.context() as patch:
            patch.setattr(DaySums, "work", lambda *_, **__: False)
            change()
            with_old_sums = lines(books)
            patch.setattr(DayQuery, "stored_rows", lambda *given: None)
            assert before != with_old_sums == lines(books)


def test_retention_leaves_the_lines_of_days_with_stored_sums_as_they_were(books):
    books.store(price(per_million_output="1"), *two_tenants())
    compact_each(books)
    store_sums(books)
    stated = exported(books, "2026-10")
    close(books, "2026-10")
    retention = Retention(books.ledger, 0)
    assert retention.work()
    store_sums(books)
    assert (exported(books, "2026-10"), lines(books)[1]) == (stated, ())


@pytest.mark.parametrize(("kind", "column"), [("day_charges", "total_cost"), ("day_node_costs", "total_picos")])
def test_verify_finds_sums_that_went_to_the_wrong_tenant_and_rebuild_mends_them(cli, books, kind, column):
    books.store(price(per_million_output="1"), *two_tenants())
    compact_each(books)
    store_sums(books)
    right, snapshot = lines(books), books.snapshot()
    [file] = snapshot.files(kind)
    rows = snapshot.store.read(file)
    rows = rows.drop_columns(column).append_column(column, pa.array(rows[column].to_pylist()[::-1], rows[column].type))
    name = file.name.replace(file.name.split("-")[1], "0")
    wrong = snapshot.store.write_file(getattr(day_sums, kind).KIND, file.day, name, rows)
    books.ledger.commit(snapshot, Change([wrong], [file]))
    assert lines(books) != right
    assert "wrong in 1 way" in cli.error("verify")

    cli("rebuild")
    store_sums(books)
    assert (lines(books), len(stored_sums(books.snapshot()))) == (right, 2)
