"""The views, in memory or in fleetmeter.duckdb.

A view is a file in `views/`. Its first line is its comment, and a line `-- name: text` is a column's. A column without
one takes the comment of the ledger column of that name, in the first kind that the view reads. A kind of
event has its comment in its declaration, and needs a file only if its view is more than its rows.
"""

import contextlib
import fcntl
import os
import re
import tempfile
import time
import uuid
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib.resources import files as package_files
from pathlib import Path
from typing import ClassVar

import duckdb

from fleetmeter_core.events.registry import EVENT_KINDS
from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.gpu.layout import cost_periods, overlaps
from fleetmeter_warehouse.gpu.stored import Split
from fleetmeter_warehouse.kinds import all_kinds, schema_id
from fleetmeter_warehouse.ledger import Ledger, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import day_bounds_us
from fleetmeter_warehouse.sql import UNSTORED_SPLIT, label_parts, literal, open_duckdb, render, split_sql, view_parts
from fleetmeter_warehouse.summed import summed_days

CATALOG_NAME = "fleetmeter.duckdb"
_PUBLISH_ATTEMPTS = 5
_DRAFT_LIFETIME_S = 3_600

# A file's inode and time of change.
Identity = tuple[int, int]

# By view. Finding a view's columns takes as long as creating it, so it is done once.
_comment_statements: dict[str, str] = {}


@dataclass(frozen=True)
class View:
    name: str
    template: str
    comment: str
    column_comments: dict[str, str]


@cache
def views() -> dict[str, View]:
    paths = (path for path in (package_files(__package__) / "views").iterdir() if path.name.endswith(".sql"))
    sources = {path.name.removesuffix(".sql"): path.read_text("utf-8") for path in paths}
    for kind in EVENT_KINDS:
        sources[kind.view] = f"-- {kind.comment}\n" + sources.get(kind.view, f"SELECT * FROM {{{kind.name}}}")
    return {name: _parse_view(name, source) for name, source in sorted(sources.items())}


def view_sql(
    name: str, snapshot: Snapshot, since: datetime | None = None, until: datetime | None = None, **parts: str
) -> str:
    """A view as a subquery, over only the files that may hold rows of the range."""
    query = render(
        views()[name].template,
        snapshot,
        since,
        until,
        billing_zone=literal(snapshot.billing.timezone),
        since="NULL",
        until="NULL",
        version=str(snapshot.version),
        committed_at=literal(snapshot.committed_at.isoformat()),
        stamp=literal(_stamp(snapshot)),
        **label_parts(()),
        **parts,
    )
    return f"({query}\n)"


def connect(snapshot: Snapshot, names: Collection[str] = ()) -> duckdb.DuckDBPyConnection:
    """An in-memory database with these views, or all. It sees this snapshot for as long as it is open."""
    connection = open_duckdb(snapshot.store.storage)
    split = Split(snapshot)
    if not split.is_stored:
        connection.from_arrow(split).create_view(UNSTORED_SPLIT)
    queries = _queries(snapshot, gpu_split=split_sql(snapshot, split), unsplit_days="[]")
    _create_views(connection, {name: queries[name] for name in names or queries})
    return connection


class Catalog:
    """DATA/fleetmeter.duckdb. DuckDB lets no reader in beside a writer, so the file is replaced, never changed."""

    # The last file that this process made, and each view's query in it. Creating and commenting the views takes longer
    # than the rest of a commit, and a commit changes few of them, so the next file starts as a copy.
    _last: ClassVar[tuple[bytes, dict[str, str]]] = b"", {}

    def __init__(self, ledger: Ledger) -> None:
        self.path = ledger.data_dir / CATALOG_NAME
        self._ledger = ledger
        self._connection: duckdb.DuckDBPyConnection | None = None
        self._known: tuple[Identity | None, str] | None = None

    def publish(self) -> None:
        """Bring the file up to the newest snapshot, if it is behind or was written for a folder that has moved."""
        for _ in range(_PUBLISH_ATTEMPTS):
            # In this order, the snapshot is at least as new as the file that it replaces.
            seen = _identity(self.path)
            snapshot = self._ledger.snapshot()
            if self._stored_stamp(seen) == _stamp(snapshot) or self._replace(seen, snapshot):
                return

    def _replace(self, seen: Identity | None, snapshot: Snapshot) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{CATALOG_NAME}.{uuid.uuid4().hex}")
        try:
            draft.write_bytes(self._database_of(snapshot))
            self._known = _identity(draft), _stamp(snapshot)
            return _swap(draft, self.path, seen)
        finally:
            draft.unlink(missing_ok=True)

    def _database_of(self, snapshot: Snapshot) -> bytes:
        # Not in the data folder, since DuckDB cannot write a database whose path has a question mark or a backslash.
        with tempfile.TemporaryDirectory(prefix="fleetmeter-") as folder:
            path, (content, held) = Path(folder, CATALOG_NAME), Catalog._last
            queries = _queries(snapshot, unsplit_days=str(_unsplit_days(snapshot)))
            if content:
                path.write_bytes(content)
            try:
                # The old storage version lets DuckDB 1.x open the file. A draft needs no log to recover from.
                with self._attached(path, "STORAGE_VERSION 'v1.0.0', RECOVERY_MODE 'no_wal_writes'") as connection:
                    _create_views(connection, {name: sql for name, sql in queries.items() if held.get(name) != sql})
                    connection.execute("CHECKPOINT")
            except (duckdb.IOException, duckdb.FatalException) as error:
                raise OSError(f"Cannot write {self.path}: {error}") from error
            Catalog._last = (content := path.read_bytes()), queries
            return content

    def _stored_stamp(self, identity: Identity | None) -> str | None:
        if identity is None:
            return None
        if self._known is None or self._known[0] != identity:
            try:
                with self._attached(self.path, "READ_ONLY") as connection:
                    self._known = identity, connection.sql("SELECT stamp FROM snapshot").fetchall()[0][0]
            except duckdb.Error:
                return None
        return self._known[1]

    @contextlib.contextmanager
    def _attached(self, path: Path, options: str) -> Iterator[duckdb.DuckDBPyConnection]:
        if self._connection is None:
            self._connection = open_duckdb(self._ledger.storage)
        self._connection.execute(f"ATTACH {literal(str(path))} AS file (TYPE duckdb, {options})")
        try:
            with self._connection.cursor() as cursor:
                yield cursor.execute("USE file")
        finally:
            self._connection.execute("DETACH file")


def remove_abandoned_drafts(data_dir: Path) -> None:
    """Delete what writers of the catalog left when they were killed."""
    for draft in data_dir.glob(f".{CATALOG_NAME}.*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > _DRAFT_LIFETIME_S:
                draft.unlink()


def _unsplit_days(snapshot: Snapshot) -> list[int]:
    """Counted from 1970. Plain DuckDB cannot split them itself, and would show them as idle."""
    days = by_day(snapshot.files("call")).keys() - by_day(snapshot.files("gpu_split")).keys() - summed_days(snapshot)
    starts_us = (day_bounds_us(day)[0] for day in sorted(days))
    costed = cost_periods(snapshot)
    return [at_us // DAY_US for at_us in starts_us if overlaps(costed, at_us, at_us + DAY_US)]


def _queries(snapshot: Snapshot, **parts: str) -> dict[str, str]:
    return {name: view_sql(name, snapshot, None, None, **parts) for name in views()}


def _create_views(connection: duckdb.DuckDBPyConnection, queries: dict[str, str]) -> None:
    connection.begin()
    for name, query in queries.items():
        connection.execute(f"CREATE OR REPLACE VIEW {name} AS {query}")
        if name not in _comment_statements:
            _comment_statements[name] = _comments(views()[name], connection.table(name).columns)
        connection.execute(_comment_statements[name])
    connection.commit()


def _comments(view: View, columns: list[str]) -> str:
    statements = [f"COMMENT ON VIEW {view.name} IS {literal(view.comment)}"]
    statements += [
        f'COMMENT ON COLUMN {view.name}."{name}" IS {literal(view.column_comments[name])}' for name in columns
    ]
    return ";".join(statements)


def _parse_view(name: str, source: str) -> View:
    comments: dict[str, str] = {}
    for kind in reversed([kind for kind in _placeholders(source) if kind in all_kinds()]):
        comments |= {
            field.name: field.metadata[b"comment"].decode() for field in all_kinds()[kind].schema if field.metadata
        }
    comments |= dict(re.findall(r"^-- (\w+): (.+)$", source, re.MULTILINE))
    return View(name, source, source.partition("\n")[0].removeprefix("-- "), comments)


def _placeholders(source: str) -> Iterator[str]:
    for name in re.findall(r"\{(\w+)\}", source):
        yield from _placeholders(view_parts()[name]) if name in view_parts() else [name]


def _stamp(snapshot: Snapshot) -> str:
    """All that the views depend on."""
    state = f"{snapshot.store.storage.url} {snapshot.table_id} {snapshot.version} {snapshot.billing.timezone}"
    return f"{state} {_definitions_id()}"


@cache
def _definitions_id() -> str:
    """It changes when an upgrade changes a view or a column."""
    return f"{zlib.crc32(repr((schema_id(), views(), view_parts())).encode()):08x}"


def _identity(path: Path) -> Identity | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _swap(draft: Path, path: Path, seen: Identity | None) -> bool:
    """Replace the file unless another writer has. A slow one would take rows away from the next reader."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        # Without waiting, since the holder may be frozen.
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if unchanged := _identity(path) == seen:
            draft.replace(path)
        return unchanged
    except BlockingIOError:
        return False
    finally:
        os.close(folder)
