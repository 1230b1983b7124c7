"""Keeps the stored sums that make statements quick up with the calls, for the past days of the last few months."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import partial

import duckdb
import pyarrow as pa

from fleetmeter_core.events.finance import Payer
from fleetmeter_streams.commit import commit_derived
from fleetmeter_streams.forget import is_erasing
from fleetmeter_streams.passed_checks import PassedChecks
from fleetmeter_warehouse.kinds import day_charges, day_node_costs
from fleetmeter_warehouse.ledger import DataFile, Ledger, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import new_name
lazy from fleetmeter_warehouse.reports.file_groups import added_up
lazy from fleetmeter_warehouse.reports.planner import totals
lazy from fleetmeter_warehouse.reports.reader import Database, Reader
lazy from fleetmeter_warehouse.reports.selection import Selection
lazy from fleetmeter_warehouse.reports.statements.charges import SUMMED, charge_days, charge_sums
lazy from fleetmeter_warehouse.reports.statements.day_query import DayQuery
lazy from fleetmeter_warehouse.reports.statements.node_days import node_days
lazy from fleetmeter_warehouse.reports.statements.statement import month_after, terms_of
lazy from fleetmeter_warehouse.reports.statements.terms import TermsBook

# Fewer calls than this are as quick to add up as their sums are to read.
DAY_CALLS_MIN = 10_000
# A statement reads the month before too, and so do its corrections.
_MONTHS_KEPT = 3
_CALLS_PER_COMMIT = 10_000_000
_CHECK_INTERVAL_S = 60
_QUERIES_AT_ONCE = 2

log = logging.getLogger(__name__)


class DaySums:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._due_at = 0.0
        # What the ledger held when nothing was due.
        self._settled: object = None

    def work(self, *, at_once: bool = False) -> bool:
        """Commit the sums of some days, and say whether any were due."""
        if not at_once and time.monotonic() < self._due_at:
            return False
        snapshot, today = self._ledger.snapshot(), datetime.now(UTC).date()
        past = [file for file in snapshot.files("call") if file.day < today]
        sources = today, past, snapshot.files("control"), stored_sums(snapshot)
        if sources != self._settled and not is_erasing(snapshot):
            try:
                if (_months(snapshot, today) or stored_sums(snapshot)) and self._refresh(today):
                    return True
                self._settled = sources
            except duckdb.Error as error:
                log.warning("Statements will be slower until their sums can be stored: %s", error)
        self._due_at = time.monotonic() + _CHECK_INTERVAL_S
        return False

    def _refresh(self, today: date) -> bool:
        with Reader(Database(self._ledger)) as reader:
            wanted = {query: query.file_in(reader.snapshot) for query in _queries(reader, today)}
        stale = set(stored_sums(reader.snapshot)).difference(wanted.values())
        due, calls = [], 0
        for query in (query for query, file in wanted.items() if not file):
            if calls < _CALLS_PER_COMMIT:
                due.append(query)
                calls += sum(file.rows for file in query.files)
        with ThreadPoolExecutor(_QUERIES_AT_ONCE) as threads:
            added = list(threads.map(partial(_write, reader), due))
        commit_derived(self._ledger, reader.snapshot, added, lambda newest: list(filter(newest.holds, stale)))
        return bool(added or stale)


def stored_sums(snapshot: Snapshot) -> list[DataFile]:
    return [*snapshot.files(day_charges.KIND.name), *snapshot.files(day_node_costs.KIND.name)]


def wrong_day_sums(ledger: Ledger, since: datetime | None, passed: PassedChecks | None = None) -> Iterator[str]:
    """Charges must agree with the calls' own summaries, and nodes' costs are worked out again."""
    if not stored_sums(ledger.snapshot()):
        return
    passed = passed or PassedChecks(ledger.storage, None)
    with Reader(Database(ledger)) as reader:
        for month in _months(reader.snapshot, datetime.now(UTC).date()):
            book = terms_of(reader.snapshot, month)
            with suppress(OSError, pa.ArrowException, duckdb.Error):
                if (since and book.until <= since) or _are_true(reader, book, since, passed):
                    continue
            yield f"{month}: its stored sums are lost, or differ from the calls. `fleetmeter rebuild` mends this."


def _are_true(reader: Reader, book: TermsBook, since: datetime | None, passed: PassedChecks) -> bool:
    def by_payer(rows: pa.Table) -> set[tuple[object, ...]]:
        sums = added_up([rows.select([*Payer._fields, *measures])], measures).select([*Payer._fields, *measures])
        return {tuple(row.values()) for row in sums.to_pylist()}

    def check(query: DayQuery, file: DataFile) -> list[str]:
        return [] if reader.snapshot.store.read(file).equals(query.rows_to_store(reader)) else [file.path]

    measures = [*SUMMED, "cost"]
    summarized = totals(reader, Selection(book.period), Payer._fields, None, measures)
    stored = ((query, query.file_in(reader.snapshot)) for query in node_days(reader, book))
    return by_payer(charge_sums(reader, book, ())) == by_payer(summarized) and not any(
        passed.run("node costs", [file, *query.files], query.digest, partial(check, query, file))
        for query, file in stored
        if file and not (since and query.until <= since)
    )


def _months(snapshot: Snapshot, today: date) -> list[str]:
    """Those up to the last that has a busy past day. The billing zone may put the day's end in the next month."""
    days = by_day(snapshot.files("call")).items()
    busy = [day for day, files in days if day < today and sum(file.rows for file in files) >= DAY_CALLS_MIN]
    return [month_after(f"{max(busy):%Y-%m}", 1 - back) for back in range(_MONTHS_KEPT + 1)] if busy else []


def _queries(reader: Reader, today: date) -> Iterator[DayQuery]:
    """A day whose calls reach into today's files would go stale with each compaction."""
    midnight = datetime(today.year, today.month, today.day, tzinfo=UTC)
    for month in _months(reader.snapshot, today):
        book = terms_of(reader.snapshot, month)
        for query in (*charge_days(reader.snapshot, book), *node_days(reader, book)) if book.files else ():
            is_past = query.until <= midnight and all(file.day < today for file in query.files)
            if is_past and sum(file.rows for file in query.files) >= DAY_CALLS_MIN:
                yield query


def _write(first: Reader, query: DayQuery) -> DataFile:
    with Reader(first.database) as reader:
        reader.snapshot = first.snapshot
        name = new_name(compacted=True, note=query.digest)
        return reader.snapshot.store.write_file(query.kind, query.day, name, query.rows_to_store(reader))
