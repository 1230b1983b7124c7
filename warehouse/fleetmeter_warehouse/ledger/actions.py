"""The lines of an entry in Delta's log, as github.com/delta-io/delta/blob/master/PROTOCOL.md defines them."""

import uuid
from collections.abc import Iterable, Sequence
from datetime import date, datetime

import msgspec
import pyarrow as pa

from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger.files import DataFile, day_bounds_us

# What a file's path has in place of a day, if it has none.
NO_DAY = "__HIVE_DEFAULT_PARTITION__"
# Other writers of checkpoints may round a file's time statistics down to the millisecond.
_STATISTICS_SLACK_US = 999
_TYPE_NAMES = {
    pa.string(): "string",
    pa.bool_(): "boolean",
    pa.int16(): "short",
    pa.int32(): "integer",
    pa.int64(): "long",
    pa.float64(): "double",
    pa.date32(): "date",
    pa.timestamp("us", "UTC"): "timestamp",
}


class _Struct(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    pass


class AddFile(_Struct, frozen=True):
    path: str
    partition_values: dict[str, str | None]
    size: int
    modification_time: int
    data_change: bool
    stats: str


class RemoveFile(_Struct, frozen=True):
    path: str
    deletion_timestamp: int
    data_change: bool


class Transaction(_Struct, frozen=True):
    """A position, with the name of its log as the application's id."""

    app_id: str
    version: int


class TableMetadata(_Struct, frozen=True):
    id: str
    format: dict[str, object]
    schema_string: str
    partition_columns: list[str]
    configuration: dict[str, str]
    created_time: int | None = None


class DeltaProtocol(_Struct, frozen=True):
    min_reader_version: int
    min_writer_version: int


class _CommitInfo(_Struct, frozen=True):
    timestamp: int = 0
    operation: str = ""
    txn_id: str = ""
    # How many lines the entry has.
    lines: str = msgspec.field(default="1", name="fleetmeter.lines")


class Action(_Struct, frozen=True):
    """It has one of these."""

    add: AddFile | None = None
    remove: RemoveFile | None = None
    txn: Transaction | None = None
    meta_data: TableMetadata | None = None
    protocol: DeltaProtocol | None = None
    commit_info: _CommitInfo | None = None


class _Bound(msgspec.Struct):
    ended_at: datetime | None = None


class _Statistics(_Struct, frozen=True):
    num_records: int
    min_values: _Bound | None = None
    max_values: _Bound | None = None


_encoder = msgspec.json.Encoder()
_decode_lines = msgspec.json.Decoder(Action).decode_lines
_decode_statistics = msgspec.json.Decoder(_Statistics).decode


def encode_entry(actions: Sequence[Action], now_ms: int) -> bytes:
    """No two entries are the same, so a writer can tell its own."""
    info = _CommitInfo(now_ms, "WRITE", str(uuid.uuid4()), str(1 + len(actions)))
    return _encoder.encode_lines([Action(commit_info=info), *actions])


def decode_entry(content: bytes) -> list[Action]:
    """Raises ValueError unless the entry is whole."""
    actions = _decode_lines(content)
    # An entry that is cut between two lines is valid JSON, and would pass for half of the commit.
    if not actions or len(actions) < int((actions[0].commit_info or _CommitInfo()).lines):
        raise ValueError("lines are missing")
    return actions


def add_action(file: DataFile, changes_rows: bool) -> Action:
    has_times = "ended_at" in all_kinds()[file.kind].schema.names
    bounds = [_Bound(from_microseconds(at_us)) for at_us in (file.first_us, file.last_us) if has_times]
    statistics = _encoder.encode(_Statistics(file.rows, *bounds)).decode()
    partition: dict[str, str | None] = {"kind": file.kind, "day": file.day.isoformat()}
    return Action(add=AddFile(file.path, partition, file.size, file.written_at_ms, changes_rows, statistics))


def path_parts(path: str) -> tuple[str, str, str]:
    """A file's kind, day and name."""
    kind, day, name = path.split("/")
    return kind.removeprefix("kind="), day.removeprefix("day="), name


def added_file(path: str, size: int, written_at_ms: int, stats: str) -> DataFile | None:
    """None for the file that fences off format 1, which has no day."""
    kind, day_text, name = path_parts(path)
    if day_text == NO_DAY:
        return None
    day, statistics = date.fromisoformat(day_text), _decode_statistics(stats)
    low, high = statistics.min_values, statistics.max_values
    if low and high and low.ended_at and high.ended_at:
        bounds = to_microseconds(low.ended_at), to_microseconds(high.ended_at) + _STATISTICS_SLACK_US
    else:
        bounds = day_bounds_us(day)
    return DataFile(kind, day, name, statistics.num_records, size, written_at_ms, *bounds)


def schema_with(schema_string: str | None, fields: Iterable[pa.Field]) -> str | None:
    """A table's schema with those of the fields that it lacks, or None if it has them all."""
    known = msgspec.json.decode(schema_string)["fields"] if schema_string else []
    names = {field["name"] for field in known}
    missing = [_delta_field(field) for field in fields if field.name not in names]
    return _encoder.encode({"type": "struct", "fields": known + missing}).decode() if missing else None


def _delta_field(field: pa.Field) -> dict[str, object]:
    metadata = {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
    return {"name": field.name, "type": _delta_type(field.type), "nullable": True, "metadata": metadata}


def _delta_type(arrow: pa.DataType) -> object:
    if pa.types.is_map(arrow):
        key, value = _delta_type(arrow.key_type), _delta_type(arrow.item_type)
        return {"type": "map", "keyType": key, "valueType": value, "valueContainsNull": True}
    if pa.types.is_list(arrow):
        return {"type": "array", "elementType": _delta_type(arrow.value_type), "containsNull": True}
    if pa.types.is_struct(arrow):
        return {"type": "struct", "fields": list(map(_delta_field, arrow))}
    return f"decimal({arrow.precision},{arrow.scale})" if pa.types.is_decimal(arrow) else _TYPE_NAMES[arrow]
