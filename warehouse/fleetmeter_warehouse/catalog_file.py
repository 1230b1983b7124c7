"""DATA/fleetmeter.duckdb: the views, for plain DuckDB.

Creating and commenting the views takes many times as long as a commit. So they never change: all that depends on the
snapshot is in macros that they call, and a commit replaces the few macros that it touches.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import duckdb

from fleetmeter_warehouse.catalog import (
    commit_sql,
    create_views,
    definitions_id,
    placeholders,
    stamp_of,
    view_sql,
    views,
)
from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.gpu.layout import cost_periods, overlaps
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger import DataFile, Ledger, Snapshot
from fleetmeter_warehouse.ledger.files import day_bounds_us
from fleetmeter_warehouse.memory import DUCKDB_LIFETIME_S
from fleetmeter_warehouse.sql import CONTROL_ROWS, by_schema, literal, open_duckdb, paths_sql, scan_paths
from fleetmeter_warehouse.summed import summed_days

CATALOG_NAME = "fleetmeter.duckdb"
_PUBLISH_ATTEMPTS = 5
_DRAFT_LIFETIME_S = 3_600

# A file's inode and time of change.
Identity = tuple[int, int]

# A file with the views of these definitions, which spares a process that opens many ledgers from creating them again.
_templates: dict[str, bytes] = {}


class _Macro(NamedTuple):
    name: str
    # Its body stays the same while these do.
    inputs: object
    body: Callable[[], str]


class Catalog:
    """DuckDB lets no reader in beside a writer, so the file is replaced, never changed."""

    def __init__(self, ledger: Ledger) -> None:
        self.path = ledger.data_dir / CATALOG_NAME
        self._ledger = ledger
        self._database: _Database | None = None
        self._renew_at = 0.0
        # The last file that was looked into or written, and its stamp.
        self._known: tuple[Identity | None, str] = None, ""

    def publish(self) -> None:
        """Bring the file up to the newest snapshot, if it is behind or was written for a folder that has moved."""
        try:
            for _ in range(_PUBLISH_ATTEMPTS):
                # In this order, the snapshot is at least as new as the file that it replaces.
                seen = _identity(self.path)
                snapshot = self._ledger.snapshot()
                if self._is_current(seen, snapshot) or self._replace(seen, snapshot):
                    return
        except BaseException as error:
            # It may be left half changed.
            self._database = None
            if isinstance(error, duckdb.IOException | duckdb.FatalException):
                raise OSError(f"Cannot write {self.path}: {error}") from error
            raise

    def _is_current(self, seen: Identity | None, snapshot: Snapshot) -> bool:
        stamp = stamp_of(snapshot)
        # Another process has hardly published what this one has just committed, and a look costs as much as a write.
        is_own_news = snapshot.version == self._ledger.own_version and stamp != self._known[1]
        if seen != self._known[0] and not is_own_news:
            self._known = seen, self._opened().stamp_in(self.path)
        return self._known == (seen, stamp)

    def _replace(self, seen: Identity | None, snapshot: Snapshot) -> bool:
        content = self._opened().content_at(snapshot, self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{CATALOG_NAME}.{uuid.uuid4().hex}")
        try:
            draft.write_bytes(content)
            self._known = _identity(draft), stamp_of(snapshot)
            return _swap(draft, self.path, seen)
        finally:
            draft.unlink(missing_ok=True)

    def _opened(self) -> _Database:
        if self._database is None or time.monotonic() >= self._renew_at:
            self._database = _Database(open_duckdb(self._ledger.storage, threads=1))
            self._renew_at = time.monotonic() + DUCKDB_LIFETIME_S
        return self._database


class _Database:
    """This process's own copy of the file, which stays open from one commit to the next."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        self._path = Path()
        self._inputs: dict[str, object] = {}
        # By kind, the files before the last day's, and the same by their columns.
        self._earlier: dict[str, tuple[list[DataFile], dict[str, list[DataFile]]]] = {}

    def stamp_in(self, path: Path) -> str:
        """Empty if the file is missing or damaged."""
        with contextlib.suppress(duckdb.Error):
            self._connection.execute(f"ATTACH {literal(str(path))} AS other (TYPE duckdb, READ_ONLY)")
            try:
                return str(self._connection.execute("SELECT stamp FROM other.snapshot").fetchall()[0][0])
            finally:
                self._connection.execute("DETACH other")
        return ""

    def content_at(self, snapshot: Snapshot, published: Path) -> bytes:
        # A cleaner of temporary files may have taken it during a quiet week.
        is_blank = not self._path.is_file() and not self._open(published)
        changed = [macro for macro in self._macros(snapshot) if self._inputs.get(macro.name) != macro.inputs]
        statements = "".join(f"CREATE OR REPLACE MACRO _{macro.name}() AS {macro.body()};" for macro in changed)
        self._connection.execute(f"BEGIN; {statements} COMMIT")
        self._inputs |= {macro.name: macro.inputs for macro in changed}
        if is_blank:
            queries = {name: view_sql(name, snapshot, None, None, **_macro_calls()) for name in views()}
            create_views(self._connection, queries)
        self._connection.execute("CHECKPOINT")
        content = self._path.read_bytes()
        if is_blank:
            _templates[definitions_id()] = content
        return content

    def _macros(self, snapshot: Snapshot) -> Iterator[_Macro]:
        for kind in _kinds_in_views():
            yield from self._file_macros(snapshot, kind)
        yield from _other_macros(snapshot)

    def _file_macros(self, snapshot: Snapshot, kind: str) -> Iterator[_Macro]:
        """The paths have macros of their own, since making one that reads files has DuckDB look for them all."""
        files, latest_files = snapshot.earlier_and_latest(kind)
        if kind not in self._earlier or self._earlier[kind][0] != files:
            self._earlier[kind] = files, by_schema(files)
        earlier, latest, paths = self._earlier[kind][1], by_schema(latest_files), {}
        for schema, alike in (alike_by_schema := latest | earlier).items():
            for part, of_part in (("earlier", earlier.get(schema, [])), ("latest", latest.get(schema, []))):
                yield _Macro(f"{kind}_{schema}_{part}", of_part, partial(paths_sql, of_part))
            paths[alike[0]] = f"trim(_{kind}_{schema}_earlier() || ' ' || _{kind}_{schema}_latest())"
        yield _Macro(kind, set(alike_by_schema), lambda: f"TABLE FROM {scan_paths(snapshot, kind, paths)}")

    def _open(self, published: Path) -> bool:
        """Start from a file that has the views, and say whether there was one."""
        self._connection.execute("USE memory; DETACH DATABASE IF EXISTS file")
        # Not in the data folder, since DuckDB cannot write a database whose path has a question mark or a backslash.
        folder = tempfile.mkdtemp(prefix="fleetmeter-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path, self._inputs = Path(folder, CATALOG_NAME), {}
        is_usable = self.stamp_in(published).endswith(definitions_id())
        if content := published.read_bytes() if is_usable else _templates.get(definitions_id()):
            self._path.write_bytes(content)
        # The old storage version lets DuckDB 1.x open the file. A copy needs no log to recover from.
        options = "TYPE duckdb, STORAGE_VERSION 'v1.0.0', RECOVERY_MODE 'no_wal_writes'"
        self._connection.execute(f"ATTACH {literal(str(self._path))} AS file ({options}); USE file")
        return bool(content)


def remove_abandoned_drafts(data_dir: Path) -> None:
    """Delete what writers of the catalog left when they were killed."""
    for draft in data_dir.glob(f".{CATALOG_NAME}.*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > _DRAFT_LIFETIME_S:
                draft.unlink()


@cache
def _kinds_in_views() -> list[str]:
    return sorted({name for view in views().values() for name in placeholders(view.template)} & all_kinds().keys())


def _macro_calls() -> dict[str, str]:
    """What takes the place of each part of a view that depends on the snapshot."""
    names = *_kinds_in_views(), *CONTROL_ROWS, "commit", "billing_zone", "unsplit_days"
    return {name: f"_{name}()" for name in names}


def _other_macros(snapshot: Snapshot) -> Iterator[_Macro]:
    def rows(source: Callable[[Snapshot], str]) -> str:
        return f"TABLE FROM {source(snapshot)}"

    controls, zone = snapshot.all_controls, snapshot.billing.timezone
    yield from (_Macro(name, controls, partial(rows, source)) for name, source in CONTROL_ROWS.items())
    yield _Macro("commit", stamp_of(snapshot), partial(rows, commit_sql))
    yield _Macro("billing_zone", zone, partial(literal, zone))
    earlier, latest = snapshot.earlier_and_latest("call")
    splits = snapshot.files("gpu_split"), snapshot.files("summed_split")
    inputs = controls, splits, earlier, {file.day for file in latest}
    yield _Macro("unsplit_days", inputs, lambda: f"CAST({_unsplit_days(snapshot)} AS BIGINT[])")


def _unsplit_days(snapshot: Snapshot) -> list[int]:
    """Counted from 1970. Plain DuckDB cannot split them itself, and would show them as idle."""
    days = {file.day for file in snapshot.files("call")} - {file.day for file in snapshot.files("gpu_split")}
    costed = cost_periods(snapshot)
    starts_us = (day_bounds_us(day)[0] for day in sorted(days - summed_days(snapshot)) if costed)
    return [at_us // DAY_US for at_us in starts_us if overlaps(costed, at_us, at_us + DAY_US)]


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
