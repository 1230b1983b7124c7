"""The views. `catalog_file.py` keeps them in fleetmeter.duckdb.

A view is a file in `views/`. Its first line is its comment, and a line `-- name: text` is a column's. A column without
one takes the comment of the ledger column of that name, in the first kind that the view reads. A kind of
event has its comment in its declaration, and needs a file only if its view is more than its rows.
"""

import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib.resources import files as package_files

import duckdb

from fleetmeter_core.events.registry import EVENT_KINDS
from fleetmeter_warehouse.gpu.stored import Split
from fleetmeter_warehouse.kinds import all_kinds, schema_id
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.sql import UNSTORED_SPLIT, label_parts, literal, open_duckdb, render, split_sql, view_parts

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
    given = {
        "billing_zone": literal(snapshot.billing.timezone),
        "since": "NULL",
        "until": "NULL",
        "commit": commit_sql(snapshot),
        **label_parts(()),
    }
    query = render(views()[name].template, snapshot, since, until, **given | parts)
    return f"({query}\n)"


def commit_sql(snapshot: Snapshot) -> str:
    at, stamp = literal(snapshot.committed_at.isoformat()), literal(stamp_of(snapshot))
    return f"(SELECT {snapshot.version} AS version, CAST({at} AS TIMESTAMPTZ) AS committed_at, {stamp} AS stamp)"


def connect(snapshot: Snapshot, names: Collection[str] = ()) -> duckdb.DuckDBPyConnection:
    """An in-memory database with these views, or all. It sees this snapshot for as long as it is open."""
    connection = open_duckdb(snapshot.store.storage)
    split = Split(snapshot)
    if not split.is_stored:
        connection.from_arrow(split).create_view(UNSTORED_SPLIT)
    parts = {"gpu_split": split_sql(snapshot, split), "unsplit_days": "[]"}
    create_views(connection, {name: view_sql(name, snapshot, None, None, **parts) for name in names or views()})
    return connection


def create_views(connection: duckdb.DuckDBPyConnection, queries: dict[str, str]) -> None:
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
    for kind in reversed([kind for kind in placeholders(source) if kind in all_kinds()]):
        comments |= {
            field.name: field.metadata[b"comment"].decode() for field in all_kinds()[kind].schema if field.metadata
        }
    comments |= dict(re.findall(r"^-- (\w+): (.+)$", source, re.MULTILINE))
    return View(name, source, source.partition("\n")[0].removeprefix("-- "), comments)


def placeholders(source: str) -> Iterator[str]:
    for name in re.findall(r"\{(\w+)\}", source):
        yield from placeholders(view_parts()[name]) if name in view_parts() else [name]


def stamp_of(snapshot: Snapshot) -> str:
    """All that the views depend on."""
    state = f"{snapshot.store.storage.url} {snapshot.table_id} {snapshot.version} {snapshot.billing.timezone}"
    return f"{state} {definitions_id()}"


@cache
def definitions_id() -> str:
    """It changes when an upgrade changes a view or a column."""
    return f"{zlib.crc32(repr((schema_id(), views(), view_parts())).encode()):08x}"
