"""What the capacity reports share: their range, their queries and their rows."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import UnionType
from typing import Any

import pyarrow as pa

from fleetmeter_core.events.fields import CLOCK_LEAD_MAX
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.file_groups import file_groups
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.schema import MONEY, TIME
from fleetmeter_warehouse.sql import render, scan

DEFAULT_SPAN = timedelta(days=7)

_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), Decimal: MONEY, datetime: TIME}


def recorded_range(snapshot: Snapshot, period: TimeRange) -> tuple[datetime, datetime]:
    """The range, cut at the newest call. Without a start it is the week up to there."""
    # A node whose clock is days ahead must not move the week away from all the others.
    latest = period.until or datetime.now(UTC) + CLOCK_LEAD_MAX
    files = snapshot.files("call", None, latest)
    until = from_microseconds(max((file.last_us for file in files), default=0) + 1)
    until = min(until, latest)
    return period.since or until - DEFAULT_SPAN, until


def fetch(
    reader: Reader,
    name: str,
    files: Sequence[DataFile],
    parameters: Mapping[str, object],
    parts: Mapping[str, str] | None = None,
    /,
    **tables: pa.Table,
) -> pa.Table:
    """Run this folder's NAME.sql over these files of calls."""
    return reader.fetch(
        _sql(reader.snapshot, name, scan(reader.snapshot, "call", files), **(parts or {})), parameters, **tables
    )


def fetch_file_groups(reader: Reader, name: str, period: TimeRange, **parameters: object) -> pa.Table:
    """Run it over each stretch of the range, so that a group may have several rows."""
    snapshot = reader.snapshot
    return pa.concat_tables(
        group.fetch(reader, _sql(snapshot, name, group.calls, in_range=group.in_range), parameters)
        for group in file_groups(snapshot, period)
    )


def _sql(snapshot: Snapshot, name: str, calls: str, **parts: str) -> str:
    measured = f"({render(template('capacity/measured'), snapshot, call=calls)})"
    return render(template(f"capacity/{name}"), snapshot, measured=measured, **parts)


def table_of(row_type: type, rows: Sequence[Any]) -> pa.Table:
    """Dataclasses as a table, which has their columns even if there are none."""
    return pa.Table.from_pylist([dataclasses.asdict(row) for row in rows], pa.schema(_arrow_type(row_type)))


def _arrow_type(annotation: Any) -> pa.DataType:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (UnionType, typing.Union):
        return _arrow_type(arguments[0])
    if origin is list:
        return pa.list_(_arrow_type(arguments[0]))
    if dataclasses.is_dataclass(annotation):
        return pa.struct([(name, _arrow_type(hint)) for name, hint in typing.get_type_hints(annotation).items()])
    return _ARROW_TYPES.get(annotation, pa.string())
