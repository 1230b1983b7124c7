"""DuckDB over a snapshot's files."""

import glob
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from importlib.resources import files as package_files

import duckdb

from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.storage import S3Storage, Storage

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def open_duckdb(storage: Storage) -> duckdb.DuckDBPyConnection:
    """An in-memory database that can read the ledger's files, keeps time in UTC and downloads nothing."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET GLOBAL TimeZone = 'UTC'")
    # It would hold no data of our file system, yet keep an entry for each file ever read: one a second.
    connection.execute("SET GLOBAL enable_external_file_cache = false")
    if isinstance(storage, S3Storage):
        from fsspec.implementations.arrow import ArrowFSWrapper

        connection.register_filesystem(ArrowFSWrapper(storage.filesystem))
    return connection


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def scan(snapshot: Snapshot, kind: str, files: Sequence[DataFile]) -> str:
    """SQL for the rows in these files, to put after FROM. With no files it still has the kind's columns."""
    if not files:
        return _no_rows(kind)
    root = glob.escape(snapshot.store.storage.url)
    paths = ", ".join(literal(f"{root}/{file.path}") for file in files)
    return f"read_parquet([{paths}], hive_partitioning = false)"


def render(
    template: str, snapshot: Snapshot, since: datetime | None = None, until: datetime | None = None, /, **parts: str
) -> str:
    """Replace each `{name}` with the SQL in `parts`, the rows of that kind, or the query in `views/parts/name.sql`.

    `{loose_call}` is the calls that are not compacted yet. The range only leaves out whole files, so the template must
    still filter by time.
    """

    def replacement(match: re.Match[str]) -> str:
        name = match[1]
        if name in parts:
            return parts[name]
        if name == "loose_call":
            return scan(snapshot, "call", [file for file in snapshot.files("call", since, until) if not file.compacted])
        if name not in all_kinds():
            return render(view_part(name), snapshot, since, until, **parts)
        dated = all_kinds()[name].time_column is not None
        return scan(snapshot, name, snapshot.files(name, since, until) if dated else snapshot.files(name))

    return _PLACEHOLDER.sub(replacement, template)


@cache
def view_part(name: str) -> str:
    return (package_files(__package__) / "views" / "parts" / f"{name}.sql").read_text("utf-8")


@cache
def _no_rows(kind: str) -> str:
    relation = _scratch().cursor().from_arrow(all_kinds()[kind].schema.empty_table())
    columns = (f'NULL::{type_} AS "{name}"' for name, type_ in zip(relation.columns, relation.types, strict=True))
    return f"(SELECT {', '.join(columns)} WHERE false)"


@cache
def _scratch() -> duckdb.DuckDBPyConnection:
    return duckdb.connect()
