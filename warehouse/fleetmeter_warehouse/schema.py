"""How a kind of row is described, and the Arrow columns of the event types."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import msgspec.inspect
import pyarrow as pa

from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.fields import Event
from fleetmeter_core.events.kind import EventKind

TIME = pa.timestamp("us", "UTC")
MONEY = pa.decimal128(38, MONEY_PLACES)
TAGS = pa.map_(pa.string(), pa.string())
COUNTS = pa.map_(pa.string(), pa.int64())

_ARROW_TYPES: dict[type, pa.DataType] = {
    msgspec.inspect.BoolType: pa.bool_(),
    msgspec.inspect.DateTimeType: TIME,
    msgspec.inspect.DecimalType: MONEY,
    msgspec.inspect.FloatType: pa.float64(),
    msgspec.inspect.IntType: pa.int64(),
    msgspec.inspect.LiteralType: pa.string(),
    msgspec.inspect.StrType: pa.string(),
}


@dataclass(frozen=True, eq=False)
class Kind:
    """One kind of row. All kinds share one Delta table, so a column's name has one type among them."""

    name: str
    schema: pa.Schema
    # The column that decides a row's day. Without one, all rows share a single partition.
    time_column: str | None = None
    # Each file of calls may have a file of this kind with the same name, which sums it up. The two are added and
    # removed in one commit, so they can never disagree.
    is_summary: bool = False
    # It is made anew from other rows when those change, and is never compacted.
    is_derived: bool = False
    # Makes the summary of a compacted file, with its rows in a fixed order.
    summarize: Callable[[pa.Table], pa.Table] | None = None
    # Says the same in fewer rows, when files are compacted.
    condense: Callable[[pa.Table], pa.Table] | None = None
    rows_per_group: int = 65_536
    # Columns with few distinct values, which Parquet stores as a dictionary. None tries that for every column.
    dictionary_columns: tuple[str, ...] | None = None
    # Columns besides the time by which files may be sorted, so that a reader can pass over row groups.
    sort_columns: tuple[str, ...] = ()


def column(name: str, arrow_type: pa.DataType, comment: str) -> pa.Field:
    return pa.field(name, arrow_type, metadata={"comment": comment})


@cache
def event_columns(event: type[Event]) -> tuple[pa.Field, ...]:
    struct = msgspec.inspect.type_info(event)
    assert isinstance(struct, msgspec.inspect.StructType)
    columns = []
    for field in struct.fields:
        described = field.type
        assert isinstance(described, msgspec.inspect.Metadata) and described.extra_json_schema
        value = described.type
        if isinstance(value, msgspec.inspect.UnionType):
            value = value.types[0]
        columns.append(column(field.name, _arrow_type(value), described.extra_json_schema["description"]))
    return tuple(columns)


def _arrow_type(value: msgspec.inspect.Type) -> pa.DataType:
    if isinstance(value, msgspec.inspect.DictType):
        return pa.map_(pa.string(), _arrow_type(value.value_type))
    return _ARROW_TYPES[type(value)]


def kind_of(events: EventKind, *derived: pa.Field, dictionary_columns: tuple[str, ...] | None = None) -> Kind:
    """The rows of a kind of event: its fields, its detail's, and any that the stream derives."""
    schema = pa.schema([*sent_columns(events), *derived])
    return Kind(events.name, schema, events.time, dictionary_columns=dictionary_columns)


def sent_columns(events: EventKind) -> list[pa.Field]:
    return [*event_columns(events.event), *detail_columns(events)]


def detail_columns(events: EventKind) -> list[pa.Field]:
    return [field for field in event_columns(events.detail) if field.name != "id"] if events.detail else []
