"""What the capacity reports share: their range, their queries and their rows."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partialmethod
from types import UnionType
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from fleetmeter_core.events.fields import CLOCK_LEAD_MAX
from fleetmeter_core.times import MICROSECOND, from_microseconds
from fleetmeter_core.work import Work, work_of
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.file_groups import file_groups
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.schema import MONEY, TIME
from fleetmeter_warehouse.sql import render, scan

DEFAULT_SPAN = timedelta(days=7)

_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), Decimal: MONEY, datetime: TIME}


class CallWindow(NamedTuple):
    """One model's calls on one node that ended from `since` to `until`, both included."""

    node: str
    model: str
    since: datetime
    until: datetime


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
        query_sql(reader.snapshot, name, scan(reader.snapshot, "call", files), **(parts or {})), parameters, **tables
    )


def fetch_file_groups(reader: Reader, name: str, period: TimeRange, **parameters: object) -> pa.Table:
    """Run it over each stretch of the range, so that a group may have several rows."""
    parts, size_bytes = [], 0
    for group in file_groups(reader.snapshot, period):
        parts.append(
            group.fetch(reader, query_sql(reader.snapshot, name, group.calls, in_range=group.in_range), parameters)
        )
        reader.check_memory(size_bytes := size_bytes + parts[-1].get_total_buffer_size())
    return pa.concat_tables(parts)


def fetch_windows(
    reader: Reader,
    name: str,
    windows: Sequence[CallWindow],
    parts: Mapping[str, str] | None = None,
    **parameters: object,
) -> pa.Table:
    """Run it over only the files that those windows touch. It has them as `windows`, numbered by `server`."""
    if not windows:
        return pa.table({})
    snapshot = reader.snapshot
    spans = reader.until_stopped({(window.since, window.until + MICROSECOND) for window in windows})
    files = {file for span in spans for file in snapshot.files("call", *span)}
    rows = [{"server": index, **window._asdict()} for index, window in enumerate(windows)]
    return fetch(reader, name, list(files), parameters, parts, windows=pa.Table.from_pylist(rows))


def query_sql(snapshot: Snapshot, name: str, calls: str, **parts: str) -> str:
    measured = f"({render(template('capacity/measured'), snapshot, call=calls)})"
    concurrent = f"({render(template('capacity/concurrent'), snapshot, measured=measured)})"
    shared = {"measured": measured, "concurrent": concurrent, "work_sums": _work_sums()}
    return render(template(f"capacity/{name}"), snapshot, **shared, **parts)


def _work_sums() -> str:
    """SQL for the sum of each kind of `Work`. It is `work_of` itself, run on the columns' names."""
    tokens = ("input_tokens", "input_tokens - uncached_tokens", "output_tokens")
    work = work_of(*(_Term(f"coalesce({column}, 0)::DOUBLE") for column in tokens))
    return ", ".join(f"sum({term.sql}) AS {kind}" for kind, term in zip(Work._fields, work, strict=True))


@dataclasses.dataclass(frozen=True)
class _Term:
    """Arithmetic that writes itself down as SQL."""

    sql: str

    def _with(self, form: str, other: _Term | int) -> _Term:
        return _Term(form.format(self.sql, other.sql if isinstance(other, _Term) else other))

    __add__ = partialmethod(_with, "({} + {})")
    __sub__ = partialmethod(_with, "({} - {})")
    __mul__ = partialmethod(_with, "({} * {})")
    __truediv__ = partialmethod(_with, "({} / {})")
    __gt__ = partialmethod(_with, "({} > {})::INTEGER")


def table_of(row_type: type, rows: Sequence[Any]) -> pa.Table:
    """Dataclasses as a table, which has their columns even if there are none."""
    return pa.Table.from_pylist(
        msgspec.to_builtins(rows, builtin_types=(datetime, Decimal)), pa.schema(_arrow_type(row_type))
    )


def _arrow_type(annotation: Any) -> pa.DataType:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (UnionType, typing.Union):
        return _arrow_type(arguments[0])
    if origin is list:
        return pa.list_(_arrow_type(arguments[0]))
    if dataclasses.is_dataclass(annotation):
        return pa.struct([(name, _arrow_type(hint)) for name, hint in typing.get_type_hints(annotation).items()])
    return _ARROW_TYPES.get(annotation, pa.string())
