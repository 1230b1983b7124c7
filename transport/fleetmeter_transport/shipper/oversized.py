"""What to send in place of a record that is larger than the broker allows."""

import logging
from collections import defaultdict

import msgspec

from fleetmeter_core.events.fields import encode_lines
from fleetmeter_core.events.registry import decode_event

log = logging.getLogger(__name__)


class _Identified(msgspec.Struct):
    id: str


_decode_id = msgspec.json.Decoder(_Identified).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def smaller_records(record: bytes) -> list[bytes]:
    """Records that mean the same to the stream, each smaller than `record`."""
    groups = _lines_by_id(record)
    if len(groups) > 1:
        middle = len(groups) // 2
        return [b"".join(line for group in half for line in group) for half in (groups[:middle], groups[middle:])]
    lines = [line for group in groups for line in group]
    slimmed = b"".join(dict.fromkeys(map(_known_fields, lines)))
    if len(slimmed) < len(record):
        return [slimmed]
    log.error("A record of %d bytes cannot be divided to fit Kafka's max.message.bytes. See `rejects`.", len(record))
    return [_stand_in(len(record))]


def _lines_by_id(record: bytes) -> list[list[bytes]]:
    """A call and its timing share an id, and must stay in one record."""
    groups: dict[str | int, list[bytes]] = defaultdict(list)
    for number, line in enumerate(record.removesuffix(b"\n").split(b"\n")):
        try:
            groups[_decode_id(line).id].append(line + b"\n")
        except _UNREADABLE:
            groups[number].append(line + b"\n")
    return list(groups.values())


def _known_fields(line: bytes) -> bytes:
    """The stream ignores unknown fields, and rejects a line that is no event, so neither need travel."""
    try:
        return encode_lines([decode_event(line)])
    except _UNREADABLE:
        return min(line, _stand_in(len(line)), key=len)


def _stand_in(size_bytes: int) -> bytes:
    """A line that the stream rejects, whose type says why."""
    return encode_lines([{"type": f"{size_bytes} bytes that did not fit Kafka's max.message.bytes"}])
