"""What budgeted accounts have spent, by the ledger."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from datetime import datetime
from functools import cache
from importlib.resources import files as package_files
from typing import Any

import duckdb
import pyarrow as pa

from fleetmeter_core.budgets import Account, Line, accounts_of, is_long_past, lines_of
from fleetmeter_core.events import Call
from fleetmeter_core.pricing import to_picos
from fleetmeter_core.times import MICROSECOND
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.schema import TIME
from fleetmeter_warehouse.sql import open_duckdb, render, scan


class Spend:
    """Running totals of the present periods, in picos.

    Files never change, so each snapshot costs only the files that came and went.
    """

    def __init__(self) -> None:
        self._picos: dict[Line, int] = {}
        self._accounts: Set[Account] = frozenset()
        self._files: set[DataFile] = set()
        self._connection: duckdb.DuckDBPyConnection | None = None

    def totals(self, snapshot: Snapshot, accounts: Set[Account]) -> Mapping[Line, int]:
        """The result is never changed afterwards, so another thread may go on reading it."""
        files = set(snapshot.files("call"))
        if files == self._files and accounts == self._accounts:
            return self._picos
        # Should a read fail, perhaps of a replaced file that is gone by now, the next call starts from nothing.
        known, self._accounts = self._accounts & accounts, frozenset()
        picos = Counter({line: amount for line, amount in self._picos.items() if line[:2] in known})
        picos.update(self._sum(snapshot, files - self._files, known))
        picos.subtract(self._sum(snapshot, self._files - files, known))
        picos.update(self._sum(snapshot, files, accounts - known))
        today = datetime.now(snapshot.billing.zone).date()
        self._picos = {line: amount for line, amount in picos.items() if not is_long_past(line, today)}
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
        rows = self._query("booked", snapshot, files, {"sought": sought}, first=min(ends), last=max(ends))
        return {label for (label,) in rows}

    def _sum(self, snapshot: Snapshot, files: Set[DataFile], accounts: Set[Account]) -> Counter[Line]:
        picos: Counter[Line] = Counter()
        if not files or not accounts:
            return picos
        schema = pa.schema([(name, pa.string()) for name in Account._fields])
        table = pa.Table.from_pylist([account._asdict() for account in accounts], schema)
        rows = self._query("by_day", snapshot, list(files), {"accounts": table}, zone=snapshot.billing.timezone)
        for tenant, job, day, cost in rows:
            for account in accounts & set(accounts_of(tenant, job)):
                picos.update(dict.fromkeys(lines_of(account, day), to_picos(cost)))
        return picos

    def _query(
        self, name: str, snapshot: Snapshot, files: Sequence[DataFile], tables: dict[str, pa.Table], **values: Any
    ) -> list[tuple[Any, ...]]:
        if self._connection is None:
            self._connection = open_duckdb(snapshot.store.storage)
        with self._connection.cursor() as cursor:
            for table_name, table in tables.items():
                cursor.register(table_name, table)
            query = render(_template(name), snapshot, calls=scan(snapshot, "call", files))
            return cursor.execute(query, values).fetchall()


@cache
def _template(name: str) -> str:
    return (package_files(__name__) / f"{name}.sql").read_text("utf-8")
