"""A file that already holds events. The stream checks them, so here they are only labelled and cut into records."""

import hashlib
import re
from collections.abc import Iterator

import msgspec
import numpy as np

from fleetmeter_core.events.registry import CONTROL_TYPES, MEASURED_TYPES
from fleetmeter_core.records import Record
from fleetmeter_producers.imports.json_lines import top_lines
from fleetmeter_producers.imports.shipment import RECORD_BYTES, Shipment
from fleetmeter_producers.imports.source import Source

_TRAFFIC_TYPE = re.compile(rf'"type"\s*:\s*"({"|".join(MEASURED_TYPES)})"')
# Events fill a shipment's bytes at about this many. Short lines of rubbish would put millions of rejects in one.
_LINES_PER_SHIPMENT_MAX = 500_000


class _Heading(msgspec.Struct):
    type: str
    id: msgspec.Raw = msgspec.Raw()


def holds_events(source: Source) -> bool:
    return source.format == "text" and any(map(_is_event, top_lines(source)))


def _is_event(line: str) -> bool:
    try:
        heading = msgspec.json.decode(line, type=_Heading)
    except ValueError, RecursionError:
        return False
    return heading.type in CONTROL_TYPES or (heading.type in MEASURED_TYPES and bool(heading.id))


def event_shipments(source: Source, import_id: str, bytes_max: int) -> Iterator[Shipment]:
    records, first_line, size = list[Record](), 1, 0
    for record, last_line, share_read in _records(source, import_id):
        records.append(Record(import_id, record))
        size += len(record)
        if size >= bytes_max or last_line - first_line >= _LINES_PER_SHIPMENT_MAX or share_read is None:
            yield Shipment(records, np.arange(first_line, last_line + 1), (), share_read or 1)
            records, first_line, size = [], last_line + 1, 0


def _records(source: Source, import_id: str) -> Iterator[tuple[bytes, int, float | None]]:
    """Each record, its last line, and the share of the file read, which is None at the end."""
    lines, size, number = list[str](), 0, 0
    for number, (line, share_read) in enumerate(source.text_lines("surrogateescape"), 1):
        traffic = _TRAFFIC_TYPE.search(line)
        event_type = traffic[1] if traffic else None
        if size >= RECORD_BYTES and event_type != "timing":
            yield _encoded(lines), number - 1, share_read
            lines, size = [], 0
        lines.append(_labelled(line.strip(), event_type, import_id))
        size += len(line)
    yield _encoded(lines), number, None


def _labelled(line: str, traffic_type: str | None, import_id: str) -> str:
    """Of two fields with one name, the later holds."""
    if traffic_type == "call" and line.endswith("}"):
        return f'{line[:-1]},"import_id":"{import_id}"}}'
    if traffic_type is None and line.startswith('{"'):
        # A control event without an id would get a random one, and be stored again by each import.
        return f'{{"id":"{hashlib.sha256(_encoded([line])).hexdigest()[:32]}",{line[1:]}'
    return line


def _encoded(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode(errors="surrogateescape")
