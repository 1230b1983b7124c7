"""What a report reads the ledger with, and the limits that it runs under."""

import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa
from cachetools import LRUCache, TTLCache, cachedmethod

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger import Ledger, Snapshot
from fleetmeter_warehouse.memory import DUCKDB_LIFETIME_S
from fleetmeter_warehouse.reports.cache import TableCache
from fleetmeter_warehouse.sql import literal, open_duckdb

# For a report's work outside DuckDB. Arrow and NumPy let go of the interpreter, but not for enough to feed more.
THREADS = min(pa.cpu_count(), 4)

_ROWS_PER_FETCH = 16_384
# A month's lines take a megabyte for each thousand.
_RECENT_MAX = 6
_MOMENTS_MAX, _MOMENT_KEPT_S = 8, 60
_ROWS_PER_TURN = 64


class TooLarge(FleetmeterError):
    """A report passed a limit of rows, memory or time."""

    def __init__(self, excess: str) -> None:
        super().__init__(f"{excess}. Narrow it with since, until or a filter, or ask for fewer groups.")


@dataclass(frozen=True)
class Answer:
    """Rows, and what the API says beside them."""

    rows: pa.Table
    extras: Mapping[str, Any] = field(default_factory=dict)


class Database:
    """One DuckDB for all of a process's reports, so that they share its threads and its memory limit."""

    def __init__(self, ledger: Ledger, *, memory_mb_max: int | None = None, rows_max: int | None = None) -> None:
        self.ledger = ledger
        self.rows_max = rows_max
        self.memory_mb_max = memory_mb_max
        # A command, which sets no limit, asks one question and has no use for this.
        self.sums = TableCache((memory_mb_max or 0) * 10**6 // 2)
        self._swept_for: Snapshot | None = None
        self._connection: duckdb.DuckDBPyConnection | None = None
        self._renew_at = 0.0
        self._opening = threading.Lock()
        self._recent = LRUCache[Hashable, Any](_RECENT_MAX)
        self._moments = TTLCache[int, tuple[Snapshot, datetime]](_MOMENTS_MAX, _MOMENT_KEPT_S)
        self._keeping = threading.Condition()

    @cachedmethod(lambda self: self._recent, lambda self, key, make: key, condition=lambda self: self._keeping)
    def recent[Result](self, key: Hashable, make: Callable[[], Result]) -> Result:
        """A result that is no table. A report that wants it while another is making it waits for that."""
        return make()

    def moment(self, version: int | None, snapshot: Snapshot, now: datetime) -> tuple[Snapshot, datetime]:
        """What an earlier report of that version saw, if no setting has changed since. Otherwise these, now kept."""
        with self._keeping:
            then = None if version is None else self._moments.get(version)
            if then and then[0].files("control") == snapshot.files("control"):
                return then
            self._moments[snapshot.version] = snapshot, now
            return snapshot, now

    def snapshot(self) -> Snapshot:
        snapshot = self.ledger.snapshot()
        if snapshot is not self._swept_for:
            self._swept_for = snapshot
            self.sums.forget_replaced(snapshot)
        return snapshot

    def cursor(self) -> duckdb.DuckDBPyConnection:
        """DuckDB starts when it is first needed, which for most reports is never."""
        with self._opening:
            if self._connection is None or time.monotonic() >= self._renew_at:
                self._connection, self._renew_at = self._open(), time.monotonic() + DUCKDB_LIFETIME_S
            return self._connection.cursor()

    def _open(self) -> duckdb.DuckDBPyConnection:
        connection = open_duckdb(self.ledger.storage)
        if self.memory_mb_max is None:
            spill_to_temporary_folder(connection)
        else:
            # A report that spilled could fill the disk that the spool needs.
            connection.execute(f"SET memory_limit = '{self.memory_mb_max}MB'; SET temp_directory = ''")
        return connection


class Reader:
    """One report's hold on one snapshot, for one thread."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.snapshot = database.snapshot()
        # Nodes have cost money up to this moment, in all parts of the report alike.
        self.now = datetime.now(UTC)
        self._cursor: duckdb.DuckDBPyConnection | None = None
        self._stopped = False
        # Results that two parts of one report both need.
        self.kept: dict[object, Any] = {}

    def go_back_to(self, version: int | None) -> None:
        """Before a report reads anything, so that several answers add up and share their work."""
        self.snapshot, self.now = self.database.moment(version, self.snapshot, self.now)

    def query(self, sql: str, parameters: Mapping[str, object] | None = None, **tables: pa.Table) -> pa.Table:
        """Rows for the answer, within the limit. Users' text goes in `parameters`, as `$name`."""
        stream = self._relation(sql, parameters, tables).to_arrow_reader(_ROWS_PER_FETCH)
        batches, rows = [], 0
        for batch in stream:
            batches.append(batch)
            self.check_size(rows := rows + len(batch))
        return pa.Table.from_batches(batches, stream.schema)

    def fetch(self, sql: str, parameters: Mapping[str, object] | None = None, **tables: pa.Table) -> pa.Table:
        """Rows that are no answer yet, so that no limit of rows applies."""
        return self._relation(sql, parameters, tables).to_arrow_table()

    def _relation(
        self, sql: str, parameters: Mapping[str, object] | None, tables: Mapping[str, pa.Table]
    ) -> duckdb.DuckDBPyRelation:
        self.check_not_stopped()
        self._cursor = self._cursor or self.database.cursor()
        for name, table in tables.items():
            self._cursor.register(name, table)
        return self._cursor.sql(sql, params=parameters)

    def check_size(self, rows: int) -> None:
        if (rows_max := self.database.rows_max) is not None and rows > rows_max:
            raise TooLarge(f"The answer has over {rows_max:,} rows")

    def may_hold(self, size_bytes: int) -> bool:
        """For sums that a report holds outside DuckDB. Adding to them takes a few times their size."""
        return not (memory_mb_max := self.database.memory_mb_max) or size_bytes <= memory_mb_max * 10**6 // 4

    def check_memory(self, size_bytes: int) -> None:
        if not self.may_hold(size_bytes):
            raise duckdb.OutOfMemoryException

    def check_not_stopped(self) -> None:
        """For a report to call between long steps that are not SQL."""
        if self._stopped:
            raise duckdb.InterruptException

    def until_stopped[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """For a long loop in Python, so that the time limit ends it."""
        for item in items:
            self.check_not_stopped()
            yield item

    def rows_of(self, table: pa.Table) -> Iterator[dict[str, Any]]:
        """Like `to_pylist`, which no other thread could interrupt."""
        for batch in self.until_stopped(table.to_batches(_ROWS_PER_TURN)):
            yield from batch.to_pylist()

    def stop(self) -> None:
        """From another thread. A statement that is just starting may miss it, so repeat it until the report ends."""
        self._stopped = True
        if self._cursor:
            self._cursor.interrupt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._cursor:
            self._cursor.close()


Report = Callable[[Reader], pa.Table | Answer]


@cache
def template(name: str) -> str:
    """The SQL in this folder's NAME.sql."""
    return (package_files(__package__) / f"{name}.sql").read_text("utf-8")


def spill_to_temporary_folder(connection: duckdb.DuckDBPyConnection) -> None:
    """DuckDB would otherwise spill into the current folder. It makes this one if it needs it, and removes it."""
    folder = Path(tempfile.gettempdir(), f"fleetmeter-{uuid.uuid4().hex}")
    connection.execute(f"SET temp_directory = {literal(str(folder))}")
