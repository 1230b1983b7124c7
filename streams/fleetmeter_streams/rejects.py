"""What is kept of a line that is set aside. It may hold a prompt or a secret, so only known fields are."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from fleetmeter_core.events.fields import Event
from fleetmeter_core.events.registry import MEASURED_TYPES
from fleetmeter_warehouse.schema import TIME

# The column that holds each row's place among all the lines of its batch.
LINE = "line"
_TEXT_LENGTH_MAX = 200
_KNOWN_NAMES = dict.fromkeys(("type", *(name for event in MEASURED_TYPES.values() for name in event.__struct_fields__)))
_Known = msgspec.defstruct("_Known", [(name, Any, None) for name in _KNOWN_NAMES])
_FIELD_IN_ERROR = re.compile(r"`\$\.(\w+)[^`]*`\Z")
_decode_known = msgspec.json.Decoder[Any](_Known).decode


class Unusable(NamedTuple):
    """A reject whose origin is still its line in the batch."""

    line: int
    reason: str
    fields: str | None
    # Only a label was set aside, and the rest of the line goes on.
    partial: bool = False


class Reject(NamedTuple):
    reason: str
    origin: str
    fields: str | None = None
    # The record among those given, counted from 0, and the line in it, counted from 1.
    record: int | None = None
    line: int | None = None
    partial: bool = False


def known_fields(source: bytes | Event | Mapping[str, Any]) -> str | None:
    """The known fields that hold plain values, as JSON. None for a line that is no JSON object."""
    if isinstance(source, bytes):
        try:
            source = msgspec.structs.asdict(_decode_known(source))
        except ValueError, RecursionError:
            return None
    values = msgspec.to_builtins(source)
    kept = {
        name: value[:_TEXT_LENGTH_MAX] if isinstance(value, str) else value
        for name in _KNOWN_NAMES
        if isinstance(value := values.get(name), str | int | float)
    }
    return msgspec.json.encode(kept).decode()


def faulty_field(error: Exception) -> str | None:
    """The event's field that a decoding error is about, if it is about one."""
    found = _FIELD_IN_ERROR.search(str(error))
    return found and found[1]


def why_undecodable(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if isinstance(error, UnicodeDecodeError):
        return "the line is not UTF-8"
    message, _, path = str(error).replace(" - at `key` in `$.", " as a name - at `$.").rpartition(" - at `$.")
    reason = f"{path.removesuffix('`')}: {message}" if message else path
    return reason[:_TEXT_LENGTH_MAX]


def unusable_rows(event_type: str, rows: pa.Table, reasons: list[str]) -> Iterator[Unusable]:
    # As text, since Python cannot hold every time that a sender can write.
    for index, column in enumerate(rows.schema):
        if column.type == TIME:
            rows = rows.set_column(index, column.name, rows[column.name].cast(pa.string()))
    values = (row for part in rows.to_batches(1_000) for row in part.to_pylist())
    for row, reason in zip(values, reasons, strict=True):
        yield Unusable(row[LINE], reason, known_fields({"type": event_type, **row}))
