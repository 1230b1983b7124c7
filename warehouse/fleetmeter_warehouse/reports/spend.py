"""What budgeted accounts have spent, by the ledger."""

from collections import Counter
from collections.abc import Iterator, Mapping, Set
from datetime import datetime, timedelta
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.budgets import Account, BudgetPeriod, accounts_for, is_long_past, periods_of
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.events.admission import Key
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.key_lines import key_lines
from fleetmeter_core.price_book import PriceBook, to_picos
from fleetmeter_core.times import MICROSECOND, from_microseconds
from fleetmeter_warehouse.columns import integers
from fleetmeter_warehouse.costs import PRICING_COLUMNS, partial_costs
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.buckets import bucket_starts
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.file_rollup import FileRollup, Shape, bucket_of
from fleetmeter_warehouse.reports.reader import template
from fleetmeter_warehouse.reports.selection import Filters
from fleetmeter_warehouse.reports.stored_rollup import stored_rollups
from fleetmeter_warehouse.rollups import START, roll_up
from fleetmeter_warehouse.schema import TIME
from fleetmeter_warehouse.sql import open_duckdb, render, scan

# A proxy's time may be a little behind the coordinator's.
_CLOCK_SLACK = timedelta(minutes=1)


class Spend:
    """Running totals of the present periods, in picos.

    Files never change, so each snapshot costs only the files that came and went.
    """

    def __init__(self) -> None:
        self._picos: dict[BudgetPeriod, int] = {}
        self._accounts: Set[Account] = frozenset()
        self._files: set[DataFile] = set()
        self._timezone = ""
        self._price_book = PriceBook(())
        self._connection: duckdb.DuckDBPyConnection | None = None
        self._searched: tuple[Set[str], Set[DataFile]] = frozenset(), frozenset()

    def totals(self, snapshot: Snapshot, accounts: Set[Account]) -> Mapping[BudgetPeriod, int]:
        """The result is never changed afterwards, so another thread may go on reading it."""
        files = set(snapshot.files("call"))
        book, known_book = snapshot.price_book, self._price_book
        # A price may change what can be priced of an unpriced call, though its file stays as it is.
        is_repriced = book is not known_book and (
            book.histories != known_book.histories or book.exchange_rates != known_book.exchange_rates
        )
        if is_repriced or snapshot.billing.timezone != self._timezone:
            self._timezone, self._accounts, self._picos = snapshot.billing.timezone, frozenset(), {}
        self._price_book = book
        if files == self._files and accounts == self._accounts:
            return self._picos
        # Should a read fail, the next call starts from nothing.
        known, self._accounts = self._accounts & accounts, frozenset()
        picos = Counter({period: amount for period, amount in self._picos.items() if period.account in known})
        picos.update(_spent(snapshot, files - self._files, known))
        try:
            picos.subtract(_spent(snapshot, self._files - files, known))
        except FileNotFoundError:
            # `forget` deletes the files that it replaces at once, so all accounts are summed again.
            picos, known = Counter(), frozenset()
        picos.update(_spent(snapshot, files, accounts - known))
        today = fleet_clock.now().astimezone(snapshot.billing.zone).date()
        self._picos = {period: amount for period, amount in picos.items() if not is_long_past(period, today)}
        self._accounts, self._files = accounts, files
        return self._picos

    def booked(self, snapshot: Snapshot, calls: Mapping[str, Call]) -> set[str]:
        """The labels of those of the calls that the snapshot holds."""
        ends = [call.ended_at for call in calls.values()]
        files = snapshot.files("call", min(ends), max(ends) + MICROSECOND) if ends else []
        if not files:
            return set()
        identities = {name: [getattr(call, name) for call in calls.values()] for name in ("node", "id")}
        sought = pa.table({"label": list(calls), **identities, "ended_at": pa.array(ends, TIME)})
        return self._labels(snapshot, "booked", files, sought, {"first": min(ends), "last": max(ends)})

    def booked_by_id(self, snapshot: Snapshot, calls: Mapping[str, tuple[str, datetime]]) -> set[str]:
        """The same, given each call's id and a time before its end. A search goes on in the files that are new."""
        if not calls:
            return set()
        first = min(at for _, at in calls.values()) - _CLOCK_SLACK
        files, (missing, searched) = snapshot.files("call", first), self._searched
        unread = [file for file in files if file not in searched] if calls.keys() <= missing else files
        sought = pa.table({"label": list(calls), "id": [call_id for call_id, _ in calls.values()]})
        found = self._labels(snapshot, "booked_by_id", unread, sought, {"first": first}) if unread else set()
        self._searched = calls.keys() - found, set(files)
        return found

    def _labels(
        self, snapshot: Snapshot, name: str, files: list[DataFile], sought: pa.Table, times: dict[str, datetime]
    ) -> set[str]:
        self._connection = self._connection or open_duckdb(snapshot.store.storage)
        with self._connection.cursor() as cursor:
            query = render(template(name), snapshot, calls=scan(snapshot, "call", files))
            rows = cursor.register("sought", sought).execute(query, times).fetchall()
        return {label for (label,) in rows}


def _spent(snapshot: Snapshot, files: Set[DataFile], accounts: Set[Account]) -> Counter[BudgetPeriod]:
    picos: Counter[BudgetPeriod] = Counter()
    # Each kind of account is summed by itself, since a tenant's sums are far fewer than its jobs' or its users'.
    for part in {account.part for account in accounts} if files else ():
        wanted = {account.value or account.tenant for account in accounts if account.part == part}
        lines = key_lines(snapshot.controls(Key)) if part == "key_id" else {}
        wanted |= {key_id for key_id, its_lines in lines.items() if not wanted.isdisjoint(its_lines)}
        for row in _daily_costs(snapshot, files, ("tenant", part) if part else ("tenant",), wanted):
            day = row[START].astimezone(snapshot.billing.zone).date()
            counted_in = accounts_for(row["tenant"], part, row[part], lines) if part else [Account(row["tenant"])]
            for account in filter(accounts.__contains__, counted_in):
                picos.update(dict.fromkeys(periods_of(account, day), to_picos(row["cost"])))
    return picos


def _daily_costs(
    snapshot: Snapshot, files: Set[DataFile], keys: tuple[str, ...], wanted: Set[str]
) -> list[dict[str, Any]]:
    """The spend for each day of the billing zone and set of keys, where the last key is a wanted one."""
    shape, values, parts = Shape(keys, ("cost", "unpriced_calls"), Filters()), pa.array(wanted, pa.string()), []

    def wanted_rows(rows: pa.Table) -> pa.Table:
        return rows.filter(pc.is_in(rows[keys[-1]], values))

    spans = {file: (file.first_us, file.last_us + 1) for file in files}
    days = {
        file: bucket_starts("day", from_microseconds(since_us), from_microseconds(until_us), snapshot.billing.zone)
        for file, (since_us, until_us) in spans.items()
    }
    every_day = sorted({start for starts in days.values() for start in starts})
    for stored in stored_rollups(snapshot, list(files), shape, (0, 2**63), every_day):
        if stored.span == stored.run.span and all(file in files for file in stored.run.files):
            rows = wanted_rows(stored.table())
            if not integers(rows["unpriced_calls"]).any():
                parts.append(rows)
                for file in stored.run.files:
                    del spans[file]
    for file, span in spans.items():
        rollup = FileRollup(snapshot, file, shape, span, tuple(days[file]))
        parts.append(wanted_rows(rollup.table()))
        if integers(parts[-1]["unpriced_calls"]).any():
            parts += _unpriced_spend(rollup, values)
    return added_up(parts, shape.measures).to_pylist() if parts else []


def _unpriced_spend(rollup: FileRollup, values: pa.Array) -> Iterator[pa.Table]:
    """Rollups of what can be priced of the calls that have no cost."""
    snapshot, keys = rollup.snapshot, rollup.shape.keys
    columns = sorted({*PRICING_COLUMNS, *keys, "requested_model", "cost"})
    with snapshot.store.open(rollup.file) as reader:
        for group, _, _ in reader.time_spans():
            calls = reader.read(columns, row_group=group)
            if calls := calls.filter(pc.and_(calls["cost"].is_null(), pc.is_in(calls[keys[-1]], values))):
                calls = calls.drop_columns("cost").append_column("cost", partial_costs(calls, snapshot.price_book))
                yield roll_up(calls, bucket_of(integers(calls["ended_at"]), rollup.starts), keys, rollup.shape.measures)
