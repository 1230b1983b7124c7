"""DuckDB over a snapshot's files."""

import glob
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cache
from importlib.resources import files as package_files

import duckdb
import msgspec

from fleetmeter_core.dimensions import COST_CENTER, DIMENSIONS, tag_name
from fleetmeter_core.events.chargeback import CostCenter
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.traffic import UNSERVED_OUTCOMES
from fleetmeter_core.history import periods, timelines
from fleetmeter_core.price_book import MILLION
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.gpu.stored import Split
from fleetmeter_warehouse.kinds import all_kinds, schema_id
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.storage import S3Storage, Storage
from fleetmeter_warehouse.rollups import HOUR_US

# The name under which DuckDB knows a `Split`.
UNSTORED_SPLIT = "unstored_gpu_split"

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def open_duckdb(storage: Storage, **config: int) -> duckdb.DuckDBPyConnection:
    """An in-memory database that can read the ledger's files, keeps time in UTC and downloads nothing."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, **config})
    connection.execute("SET GLOBAL TimeZone = 'UTC'")
    # It would hold no data of our file system, yet keep an entry for each file ever read: one a second.
    connection.execute("SET GLOBAL enable_external_file_cache = false")
    if isinstance(storage, S3Storage):
        from fsspec.implementations.arrow import ArrowFSWrapper

        connection.register_filesystem(ArrowFSWrapper(storage.filesystem))
    return connection


def literal(text: str) -> str:
    # DuckDB's parser would take a NUL for the end of the query.
    quoted = "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"
    return f"({quoted})" if "\0" in text else quoted


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def dimension_sql(name: str, snapshot: Snapshot) -> str:
    """A call's value in a dimension."""
    if name == COST_CENTER:
        return _cost_center_sql(snapshot)
    return f"tags[{literal(tag)}]" if (tag := tag_name(name)) else identifier(name)


def floor_among(value: str, steps: Sequence[int]) -> str:
    """SQL for the last of the sorted steps that the value has reached, as a binary search. Null gets the first."""
    if len(steps) == 1:
        return f"CAST({steps[0]} AS BIGINT)"
    below, above = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    return f"CASE WHEN {value} >= {above[0]} THEN {floor_among(value, above)} ELSE {floor_among(value, below)} END"


def scan(snapshot: Snapshot, kind: str, files: Sequence[DataFile]) -> str:
    """SQL for the rows in these files, to put after FROM. It has all of the kind's columns, whatever the files have."""
    return scan_paths(snapshot, kind, {alike[0]: paths_sql(alike) for alike in by_schema(files).values()})


def by_schema(files: Sequence[DataFile]) -> dict[str, list[DataFile]]:
    found: dict[str, list[DataFile]] = {}
    for file in files:
        found.setdefault(file.schema_id, []).append(file)
    return found


def paths_sql(files: Sequence[DataFile]) -> str:
    """DuckDB parses and stores one long text many times faster than a list."""
    return literal(" ".join(file.path for file in files))


def scan_paths(snapshot: Snapshot, kind: str, paths: Mapping[DataFile, str]) -> str:
    """As `scan`, given for each set of files with the same columns one of them, and SQL for all their paths."""
    if not paths:
        return f"(SELECT {_columns_sql(kind, ())} WHERE false)"
    root = literal(f"{glob.escape(snapshot.store.storage.url)}/")

    def parquet(file: DataFile) -> str:
        # The root may have a space in it, but no NUL.
        joined = f"{root} || replace({paths[file]}, ' ', chr(0) || {root})"
        return f"read_parquet(string_split({joined}, chr(0)), hive_partitioning = false)"

    if [file.schema_id for file in paths] == [schema_id()]:
        return parquet(*paths)
    # DuckDB's own union_by_name would open every file before each query.
    selects = (f"SELECT {_columns_sql(kind, snapshot.store.columns_of(file))} FROM {parquet(file)}" for file in paths)
    return f"({' UNION ALL '.join(selects)})"


def split_sql(snapshot: Snapshot, split: Split) -> str:
    """Like `scan`, for the split of GPU time. DuckDB must know `split` as UNSTORED_SPLIT."""
    rows = scan(snapshot, "gpu_split", split.files)
    if split.skipped_hours_us:
        hours = ", ".join(str(hour_us // HOUR_US) for hour_us in split.skipped_hours_us)
        rows = f"(FROM {rows} WHERE (epoch_us(ran_until) - 1) // {HOUR_US} NOT IN ({hours}))"
    return rows if split.is_stored else f"(FROM {rows} UNION ALL FROM {UNSTORED_SPLIT})"


def label_parts(labels: Sequence[str]) -> dict[str, str]:
    """SQL that selects these expressions as `label_0` and so on, since it would take `tag.Env` for `tag.env`."""
    names = [f"label_{number}" for number in range(len(labels))]
    selected = (f"{label} AS {name}, " for label, name in zip(labels, names, strict=True))
    return {"labels": "".join(selected), "label_names": "".join(f"{name}, " for name in names)}


def render(
    template: str, snapshot: Snapshot, since: datetime | None = None, until: datetime | None = None, /, **parts: str
) -> str:
    """Replace each `{name}` with the SQL in `parts`, `_RULES` or `CONTROL_ROWS`, the rows of that kind, or
    `views/parts/name.sql`.

    The range only leaves out whole files, so the template must still filter by time.
    """

    def replacement(match: re.Match[str]) -> str:
        name = match[1]
        if name in parts:
            return parts[name]
        if name in _RULES:
            return _RULES[name]
        if name in CONTROL_ROWS:
            return CONTROL_ROWS[name](snapshot)
        if name not in all_kinds():
            return render(view_parts()[name], snapshot, since, until, **parts)
        dated = all_kinds()[name].time_column is not None
        return scan(snapshot, name, snapshot.files(name, since, until) if dated else snapshot.files(name))

    return _PLACEHOLDER.sub(replacement, template)


@cache
def view_parts() -> dict[str, str]:
    paths = sorted((package_files(__package__) / "views" / "parts").iterdir(), key=str)
    return {path.name.removesuffix(".sql"): path.read_text("utf-8") for path in paths}


def _columns_sql(kind: str, stored: Sequence[str]) -> str:
    nulls = _null_columns(kind)
    return ", ".join(identifier(name) if name in stored else null for name, null in nulls.items())


@cache
def _null_columns(kind: str) -> dict[str, str]:
    relation = _scratch().cursor().from_arrow(all_kinds()[kind].schema.empty_table())
    types = zip(relation.columns, relation.types, strict=True)
    return {name: f"NULL::{type_} AS {identifier(name)}" for name, type_ in types}


def _price_ends(snapshot: Snapshot) -> str:
    """The prices that were corrected or have a successor. Those that are not listed hold for good."""
    ends = {price.id: until for history in snapshot.price_book.histories.values() for price, until in periods(history)}
    ended = (price.id for price in snapshot.controls(Price) if ends.get(price.id, True))
    rows = [{"id": id, "corrected": id not in ends, "valid_until": ends.get(id)} for id in ended]
    return _rows_sql(rows, id="VARCHAR", corrected="BOOLEAN", valid_until="TIMESTAMPTZ")


def _node_cost_periods(snapshot: Snapshot) -> str:
    rows = [
        {
            "node": cost.node,
            "micro_gpus": round(cost.gpus * MILLION),
            "picos_per_hour": str(cost.picos_per_hour),
            "micros_per_month": None if cost.per_month is None else int(cost.per_month * MILLION),
            "valid_from": cost.valid_from,
            "valid_until": until,
        }
        for timeline in timelines(snapshot.controls(NodeCost)).values()
        for cost, until in periods(timeline)
    ]
    types = {"node": "VARCHAR", "micro_gpus": "BIGINT", "picos_per_hour": "HUGEINT", "micros_per_month": "BIGINT"}
    return _rows_sql(rows, **types, valid_from="TIMESTAMPTZ", valid_until="TIMESTAMPTZ")


def _cost_center_sql(snapshot: Snapshot) -> str:
    """Tenants with the same history share a branch, so there are about as many branches as cost centres."""
    tenants_by_history: dict[str, list[str]] = {}
    for (tenant,), timeline in timelines(snapshot.controls(CostCenter)).items():
        history = " ".join(
            f"WHEN epoch_us(ended_at) >= {to_microseconds(record.valid_from)} "
            f"THEN {literal(record.cost_center) if record.cost_center else 'NULL'}"
            for record in reversed(timeline)
        )
        tenants_by_history.setdefault(history, []).append(literal(tenant))
    branches = (f"WHEN tenant IN ({', '.join(them)}) THEN CASE {it} END" for it, them in tenants_by_history.items())
    return f"CAST(CASE WHEN false THEN NULL {' '.join(branches)} END AS VARCHAR)"


def _cost_center_periods(snapshot: Snapshot) -> str:
    rows = [
        record.decision | {"valid_until": until}
        for timeline in timelines(snapshot.controls(CostCenter)).values()
        for record, until in periods(timeline)
        if record.cost_center
    ]
    return _rows_sql(rows, tenant="VARCHAR", cost_center="VARCHAR", valid_from="TIMESTAMPTZ", valid_until="TIMESTAMPTZ")


def _rows_sql(rows: Sequence[object], **types: str) -> str:
    """Rows as a part of the query itself, so that a view can hold them."""
    content, structure = (literal(msgspec.json.encode(value).decode()) for value in (rows, [types]))
    return f"(SELECT unnest(from_json({content}, {structure}), recursive := true))"


# Placeholders whose SQL comes from a rule in `fleetmeter_core`, so that the rule is written once.
_RULES = {
    "served": f"outcome NOT IN ({', '.join(map(literal, UNSERVED_OUTCOMES))})",
    "dimensions": ", ".join(map(identifier, DIMENSIONS)),
}
# The same, for tables that follow from the control events alone.
CONTROL_ROWS: dict[str, Callable[[Snapshot], str]] = {
    "price_ends": _price_ends,
    "node_cost_periods": _node_cost_periods,
    "cost_center_periods": _cost_center_periods,
}


@cache
def _scratch() -> duckdb.DuckDBPyConnection:
    return duckdb.connect()
