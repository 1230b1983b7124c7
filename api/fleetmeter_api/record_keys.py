"""A sender's lines as records for Kafka, where the calls that compete for one thing must share a key."""

from collections import defaultdict
from io import BytesIO

import msgspec

from fleetmeter_core.events.fields import Name
from fleetmeter_core.events.registry import CONTROL_TYPES
from fleetmeter_core.records import CONTROL_KEY, Record

# For lines that the stream will reject, and for a spool that no Kafka reads.
UNKEYED = "http"


class _KeyFields(msgspec.Struct, gc=False):
    type: str = ""
    id: str = ""
    node: Name | None = None
    credential: Name | None = None


_decode = msgspec.json.Decoder(_KeyFields).decode


def keyed_records(body: bytes) -> list[Record]:
    """One record for each key. A timing goes with the call of its id, wherever in the body that is."""
    lines: dict[str, bytearray] = defaultdict(bytearray)
    key_of_call: dict[str, str] = {}
    early_timings: list[tuple[str, bytes]] = []
    for text in BytesIO(body.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\n") + b"\n"):
        try:
            line = _decode(text)
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            line = _KeyFields()
        key = CONTROL_KEY if line.type in CONTROL_TYPES else line.credential or line.node or UNKEYED
        if line.type == "call":
            key_of_call[line.id] = key
        elif line.type == "timing":
            if line.id not in key_of_call:
                early_timings.append((line.id, text))
                continue
            key = key_of_call[line.id]
        lines[key] += text
    for call_id, text in early_timings:
        lines[key_of_call.get(call_id, UNKEYED)] += text
    return [Record(key, bytes(text)) for key, text in lines.items()]
