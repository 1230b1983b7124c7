"""Control events in a body of events. They are checked and signed before the body is accepted."""

from io import BytesIO

import msgspec

from fleetmeter_api.auth import holds_control_events
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.registry import decode_event
from fleetmeter_streams.rejects import why_undecodable
from fleetmeter_warehouse.reports.ranges import BadParameter

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def signed(body: bytes, actor: str) -> bytes:
    """The body, with the actor in each control event. Raises BadParameter for one that would be rejected."""
    if not holds_control_events(body):
        return body
    lines = enumerate(BytesIO(body.removeprefix(b"\xef\xbb\xbf")), start=1)
    return b"".join(_signed(line, number, actor) if holds_control_events(line) else line for number, line in lines)


def _signed(line: bytes, number: int, actor: str) -> bytes:
    try:
        event = decode_event(line)
    except (ValueError, RecursionError) as error:
        raise BadParameter(f"line {number}", f"{why_undecodable(error)}. Nothing in this request was kept.") from None
    if not isinstance(event, ControlEvent):
        return line
    # Without an id of its own, an event that the spool delivers twice would be two changes.
    return msgspec.json.encode({**_decode_fields(line), "id": event.id, "actor": actor}) + b"\n"
