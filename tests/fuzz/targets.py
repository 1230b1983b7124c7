"""What must hold for any bytes. Each target uses only public entry points, and a plainer reader as its judge."""

import contextlib
import json
from datetime import UTC, datetime
from io import BytesIO

import msgspec

from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.traffic import CALL, Call, Throttle, Timing
from fleetmeter_core.price_book import PriceBook
from fleetmeter_producers.proxy.admission.token_bound import token_bound_for
from fleetmeter_producers.wire.charges import fill_charges
from fleetmeter_producers.wire.errors import pushback_status
from fleetmeter_producers.wire.figures import Observed, fill_speeds, fill_tokens
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.meter import Meter
from fleetmeter_producers.wire.request import BadRequest, parse_request
from fleetmeter_streams.check import check
from fleetmeter_streams.decode import decode
from fleetmeter_warehouse.costs import costs
from tests.fuzz.gateways import gateways
from tests.support.books import call, ndjson, timing

NOW = datetime(2027, 1, 1, tzinfo=UTC)
PATHS = list(FORMATS)
FRAMINGS = ["sse", "ndjson", "whole"]
UNREADABLE = (ValueError, RecursionError)

_NEIGHBOUR = call(id="a neighbour")
_NEIGHBOUR_LINES = ndjson(_NEIGHBOUR, timing(_NEIGHBOUR, queued_ms=7))
_decode_event = msgspec.json.Decoder(Call | Timing | Throttle).decode


def events(data):
    """Each line is stored as it was sent or is rejected, never both. None raises, or harms a neighbour."""
    data = data if data.endswith(b"\n") else data + b"\n"
    # On its own, a call with its timing takes the decoder's short way.
    records = [data, _NEIGHBOUR_LINES + data]
    lines = [line for record in records for line in BytesIO(record.removeprefix(b"\xef\xbb\xbf"))]
    sent = dict(_readable_events(lines))
    batch = decode(records)
    assert batch.events[CALL]["line"].to_pylist() == [number for number, event in sent.items() if type(event) is Call]
    check(batch, NOW)
    if book := [event for _, event in batch.controls if isinstance(event, Price)]:
        assert len(costs(batch.events[CALL], PriceBook(book))) == len(batch.events[CALL])

    rows = {row["line"]: row for table in batch.events.values() for row in table.to_pylist()}
    for number, row in rows.items():
        _assert_stored(sent[number], row)
        if type(sent[number]) is Call:
            record, _ = batch.place(number)
            _assert_has_its_own_timing(row, [it for line, it in sent.items() if batch.place(line)[0] == record])
    assert batch.record_starts[1] in rows
    seen = [*rows, *(number for number, _ in batch.controls), *(unusable.line for unusable in batch.unusable)]
    assert len(seen) == len(set(seen))
    for number in set(range(len(lines))).difference(seen):
        assert not lines[number].strip() or type(sent.get(number)) is Timing


def _readable_events(lines):
    for number, line in enumerate(lines):
        with contextlib.suppress(*UNREADABLE):
            yield number, _decode_event(line)


def _assert_stored(event, row):
    for name, value in msgspec.structs.asdict(event).items():
        assert row[name] == value or (name == "locality" and value is None), name


def _assert_has_its_own_timing(row, record):
    namesakes = [event for event in record if event.id == row["id"]]
    timings = [event for event in namesakes if type(event) is Timing]
    has_twin = sum(type(event) is Call for event in namesakes) > 1
    stored = Timing(**{name: row[name] for name in Timing.__struct_fields__})
    assert stored in timings or (stored == Timing(id=row["id"]) and (has_twin or not timings))


_REQUESTS = {path: parse_request(FORMATS[path], b'{"prompt": "hello", "stream": true}') for path in PATHS}
# One document that gives more input tokens than any seed, in every format.
_CLOSING_TOKENS = 10**9
_CLOSING = json.dumps(
    {
        "done": True,
        "prompt_eval_count": _CLOSING_TOKENS,
        "usage": {
            **dict.fromkeys(("prompt_tokens", "input_tokens"), _CLOSING_TOKENS),
            **dict.fromkeys(("cache_read_input_tokens", "cache_creation_input_tokens"), 0),
            "iterations": [],
        },
    }
).encode()


def reply(data):
    """Three bytes choose the format, the framing and the size of the pieces. No reply can cost its call its row."""
    if len(data) < 3:
        return
    path, framing, body = PATHS[data[0] % len(PATHS)], FRAMINGS[data[1] % 3], data[3:]
    size, hide_usage = max(data[2], len(body) // 16, 1), data[1] % 2 == 0
    whole, split = (Meter(FORMATS[path].parser(), framing, hide_usage=hide_usage) for _ in range(2))
    shown = whole.feed(body, 2) + whole.finish(3)
    pieces = [split.feed(body[start : start + size], 2 + start / 1000) for start in range(0, len(body), size)]
    assert b"".join(pieces) + split.finish(9) == shown
    assert repr(split.reading) == repr(whole.reading)
    if shown != body:
        assert split.hides_usage
        _assert_only_usage_is_missing(body, shown)
    _assert_events_are_valid(_REQUESTS[path], split)

    if framing != "whole":
        whole.feed(b"data: %b\n\n" % _CLOSING if framing == "sse" else _CLOSING + b"\n", 4)
        assert whole.reading.input_tokens >= _CLOSING_TOKENS, "what came before has cost a sound event its counts"


def _assert_only_usage_is_missing(body, shown):
    kept = shown.splitlines(keepends=True)
    for line in body.splitlines():
        if kept and kept[0].rstrip(b"\r\n") == line:
            del kept[0]
        elif line.strip():
            event = json.loads(line.removeprefix(b"data:").strip().decode(errors="replace"))
            assert event["usage"] and not event.get("choices") and not event.get("error")
    assert not kept


def _assert_events_are_valid(request, meter):
    call, timing = Call(id="c", node="n", provider="local", model="m", tenant="t", ended_at=NOW), Timing(id="c")
    fill_tokens(call, request, meter.reading)
    fill_charges(call, request, meter.reading)
    fill_speeds(timing, call, meter, Observed(1, repeated_share=0.1))
    for event in (call, timing):
        assert _decode_event(msgspec.json.encode(event)) == event
    assert (call.cached_tokens or 0) + (call.cache_write_tokens or 0) <= (call.input_tokens or 0)
    assert (call.reasoning_tokens or 0) <= (call.output_tokens or 0)
    assert pushback_status(meter.reading.error) in (None, 429, *range(500, 600))


def request(data):
    """A byte chooses the format. A request is refused by name, or goes on meaning what it did, and asking for usage."""
    if not data:
        return
    wire_format, body = FORMATS[PATHS[data[0] % len(PATHS)]], data[1:]
    try:
        parsed = parse_request(wire_format, body)
    except BadRequest as refusal:
        assert "\n" not in str(refusal).encode().decode()
        return
    assert parsed.added_usage or parsed.body == body
    asked, sent = _as_a_server_reads(body), _as_a_server_reads(parsed.body)
    streams = wire_format.streams_by_default if asked.get("stream") is None else asked["stream"]
    assert (parsed.model, parsed.streamed) == (asked.get("model") or "", wire_format.generates and streams)
    assert asked.get("background") in (None, False)
    if parsed.streamed and wire_format.usage_on_request:
        options = asked.get("stream_options") or {}
        assert parsed.added_usage == (options.get("include_usage") is not True)
        asked["stream_options"] = options | {"include_usage": True}
    assert sent == asked
    assert parsed.guess_input_tokens() is None or 0 <= parsed.guess_input_tokens() <= 2 * len(body)
    token_bound = token_bound_for(parsed, ())
    assert msgspec.json.decode(msgspec.json.encode(token_bound), type=type(token_bound)) == token_bound


def _as_a_server_reads(body):
    # Python has no limit on the digits of a float.
    return json.loads(body.decode(errors="replace"), parse_int=float)


TARGETS = {"events": events, "reply": reply, "request": request, "gateways": gateways}
