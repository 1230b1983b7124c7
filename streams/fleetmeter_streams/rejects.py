"""What is kept of a line that is set aside. It may hold a prompt or a secret, so only known fields are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from fleetmeter_core.events.traffic import Call, Event, Throttle, Timing

_TEXT_LENGTH_MAX = 200
_KNOWN_NAMES = dict.fromkeys(("type", *Call.__struct_fields__, *Timing.__struct_fields__, *Throttle.__struct_fields__))
_Known = msgspec.defstruct("_Known", [(name, Any, None) for name in _KNOWN_NAMES])
_decode_known = msgspec.json.Decoder[Any](_Known).decode


class Reject(NamedTuple):
    reason: str
    origin: str
    fields: str | None = None
    # The record among those given, counted from 0, and the line in it, counted from 1.
    record: int | None = None
    line: int | None = None


def known_fields(source: bytes | Event | Mapping[str, Any]) -> str | None:
    """The known fields that hold plain values, as JSON. None for a line that is no JSON object."""
    if isinstance(source, bytes):
        try:
            source = msgspec.structs.asdict(_decode_known(source))
        except (ValueError, RecursionError):
            return None
    values = msgspec.to_builtins(source)
    kept = {
        name: value[:_TEXT_LENGTH_MAX] if isinstance(value, str) else value
        for name in _KNOWN_NAMES
        if isinstance(value := values.get(name), str | int | float)
    }
    return msgspec.json.encode(kept).decode()


def why_undecodable(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if isinstance(error, UnicodeDecodeError):
        return "the line is not UTF-8"
    message, _, path = str(error).rpartition(" - at `$.")
    reason = f"{path.removesuffix('`')}: {message}" if message else path
    return reason[:_TEXT_LENGTH_MAX]
