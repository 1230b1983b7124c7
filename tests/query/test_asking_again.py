"""The API keeps what it has added up. Whatever then changes, it must answer as a reader that keeps nothing does."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from unittest import mock

import pytest

from fleetmeter_core.budgets import Account, BudgetPeriod
from fleetmeter_core.price_book import Scope, to_picos
from fleetmeter_warehouse.reports import file_groups
from fleetmeter_warehouse.reports.calls import Page, calls
from fleetmeter_warehouse.reports.capacity.diagnosis import diagnosis
from fleetmeter_warehouse.reports.prices import calls_before
from fleetmeter_warehouse.reports.ranges import parse_range
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.reports.spend import Spend
from fleetmeter_warehouse.reports.statements.exports import export
from fleetmeter_warehouse.reports.statements.gpu_cost import gpu_cost
from fleetmeter_warehouse.reports.usage import usage
from tests.query.fleet import compaction, events
from tests.support.books import Books, call, price, utc
from tests.support.statements import compact_each, node_cost, ran, reader_of

ZONE = "Asia/Kathmandu"
PERIOD = parse_range("2026-10-23T12:34", "2026-10-26T20:00", ZONE)


@pytest.fixture
def books(tmp_path):
    books = Books(tmp_path, billing={"timezone": ZONE})
    books.store(price(per_second="0.0004"), node_cost("2026-10-22T00:00"), *events(1, 400))
    compaction(books)
    return books


def answers(database):
    with Reader(database) as reader:
        return (
            calls(reader, Selection(PERIOD), Page("slowest", 7)).rows.to_pylist(),
            calls(reader, Selection(PERIOD), Page("costliest", 7, search="GLOBE")).rows.to_pylist(),
            gpu_cost(reader, Selection(PERIOD), ["day", "tenant"]).to_pylist(),
            export(reader, Filters(), "2026-10", "focus")[0],
            diagnosis(reader, PERIOD).to_pylist(),
        )


def test_kept_sums_follow_every_change(books):
    keeping, before = Database(books.ledger, memory_mb_max=256), None
    changes = [
        # It ends after the range, so only its start puts it among the files of the days that it ran through.
        ran("globex", "2026-10-24T01:00", "2026-10-29T01:00"),
        price(per_second="0.5", valid_from="2026-10-25T00:00:00Z"),
        node_cost("2026-10-24T09:00", per_gpu_hour="9"),
        ran("globex", "2026-10-24T03:00", "2026-10-24T04:00"),
    ]
    for change in changes:
        books.store(change)
        with mock.patch.object(file_groups, "GROUP_CALLS_MIN", 150):
            kept = answers(keeping)
        assert before != kept == answers(Database(books.ledger))
        before = kept
        compact_each(books)


def test_nothing_is_kept_of_files_that_were_replaced(books):
    def kept_after_asking(database):
        answers(database)
        with Reader(database) as reader:
            usage(reader, Selection(PERIOD), ["tenant"])
            [in_duckdb] = reader.fetch("SELECT sum(memory_usage_bytes) AS bytes FROM duckdb_memory()")["bytes"]
        return len(database.sums), in_duckdb.as_py()

    running = Database(books.ledger, memory_mb_max=256)
    for seed in range(2, 5):
        books.store(*events(seed, 50))
        kept_after_asking(running)
        compaction(books)
    fresh = kept_after_asking(Database(books.ledger, memory_mb_max=256))
    assert kept_after_asking(running) == fresh
    assert fresh[0] > 0


def test_a_past_month_is_not_read_twice(books):
    with Reader(Database(books.ledger, memory_mb_max=256)) as reader:
        first = export(reader, Filters(), "2026-10", "csv")[0]
        with mock.patch.object(reader, "fetch", wraps=reader.fetch) as fetch:
            assert export(reader, Filters(), "2026-10", "csv")[0] == first
    assert not [sql for (sql, *_), _ in fetch.call_args_list if "kind=call" in sql]


def test_spend_is_cut_at_a_midnight_that_falls_inside_an_hours_summary(tmp_path):
    books, spend = Books(tmp_path, billing={"timezone": ZONE}), Spend()
    midnight = datetime.now(books.snapshot().billing.zone).replace(hour=0, minute=0, second=0, microsecond=0)
    accounts = {Account("acme"), Account("acme", "job", "j")}
    books.store(price(valid_from="2020-01-01T00:00:00Z", per_million_output="1"))
    for minutes, job, millions in [(-90, "j", 1), (-1, "j", 2), (0, "j", 4), (1, None, 8), (90, "other", 16)]:
        ended_at = (midnight + timedelta(minutes=minutes)).astimezone(UTC)
        books.store(call(ended_at=ended_at, job=job, output_tokens=millions * 10**6))
    spent = {("total", None): 31, ("total", "j"): 7, ("day", None): 28, ("day", "j"): 4}
    for _ in ("loose", "packed"):
        for totals in (spend.totals(books.snapshot(), accounts), Spend().totals(books.snapshot(), accounts)):
            for (per, job), amount in spent.items():
                assert totals[
                    BudgetPeriod(Account("acme", job and "job", job), per, midnight.date() if per == "day" else None)
                ] == to_picos(Decimal(amount))
        compaction(books)


def test_spend_outlasts_the_deletion_of_a_replaced_file(tmp_path):
    books, spend, accounts = Books(tmp_path), Spend(), {Account("acme")}
    books.store(price(valid_from="2020-01-01T00:00:00Z", per_million_output="1"))
    books.store(call(output_tokens=1_000_000), call(output_tokens=2_000_000))
    books.store(call(output_tokens=4_000_000))
    before, files = dict(spend.totals(books.snapshot(), accounts)), books.snapshot().files("call")
    compaction(books)
    for file in files:
        (books.settings.data_dir / "ledger" / file.path).unlink()
    assert spend.totals(books.snapshot(), accounts) == before
    assert before[BudgetPeriod(Account("acme"), "total", None)] == to_picos(Decimal(7))


def test_earlier_calls_count_once_in_scopes_that_overlap(books):
    scopes = {Scope("local", "smol", tenant="acme"), Scope("local", "smol", node="gpu-2")}
    [(count, day)] = books.rows(
        f"SELECT count(*), timezone('{ZONE}', min(ended_at))::DATE FROM calls"
        " WHERE model = 'smol' AND (tenant = 'acme' OR node = 'gpu-2') AND ended_at < '2026-10-25 07:07:00'"
    )
    with reader_of(books) as reader:
        found, first_day = calls_before(reader, scopes, utc("2026-10-25T07:07"))
    assert (found, first_day.astimezone(books.snapshot().billing.zone).date()) == (count, day)
