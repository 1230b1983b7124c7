"""What must hold for any bytes. The tests run these on their seeds, and `python -m tests.fuzz` under atheris."""

import contextlib
from datetime import UTC, datetime
from io import BytesIO

from fleetmeter_core.control.prices import Price
from fleetmeter_core.events import Call, Timing, encode_lines
from fleetmeter_core.pricing import PriceBook
from fleetmeter_producers.wire.figures import Observed, fill_speeds, fill_tokens
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.meter import Meter, framing_of
from fleetmeter_producers.wire.request import BadRequest, parse_request
from fleetmeter_streams.checks import check
from fleetmeter_streams.costs import costs
from fleetmeter_streams.decode import decode
from tests.support.books import call, ndjson, price, timing
from tests.wire.recorded import RECORDINGS

NOW = datetime(2027, 1, 1, tzinfo=UTC)
PATHS = list(FORMATS)
FRAMINGS = ["sse", "ndjson", "whole"]


def checked(record):
    batch = decode([record])
    check(batch, NOW)
    return batch


def events(data):
    """No line raises, and none is both stored and rejected, or vanishes."""
    batch = checked(data)
    costs(batch.calls, PriceBook(event for _, event in batch.controls if isinstance(event, Price)))
    kept = [*batch.calls["line"].to_pylist(), *batch.throttles["line"].to_pylist(), *(n for n, _ in batch.controls)]
    seen = [*kept, *(unusable.line for unusable in batch.unusable)]
    assert len(seen) == len(set(seen))
    for number, line in enumerate(BytesIO(data.removeprefix(b"\xef\xbb\xbf"))):
        assert number in seen or line.isspace() or b"timing" in line or b"\\u" in line


def reply(data):
    """The first three bytes choose the format, the framing and a split. No reply can cost its call its row."""
    if len(data) < 3:
        return
    wire_format, framing, body = FORMATS[PATHS[data[0] % len(PATHS)]], FRAMINGS[data[1] % 3], data[3:]
    cut = len(body) * data[2] // 255
    whole, split = (Meter(wire_format.parser(), framing, hide_usage=True) for _ in range(2))
    shown = whole.feed(body, 2) + whole.finish(3)
    assert split.feed(body[:cut], 1.5) + split.feed(body[cut:], 2) + split.finish(3) == shown
    assert repr(split.reading) == repr(whole.reading)

    call, timing = Call(id="c", node="n", provider="local", model="m", tenant="t", ended_at=NOW), Timing(id="c")
    fill_tokens(call, parse_request(wire_format, b'{"prompt": "hello"}'), split.reading)
    fill_speeds(timing, call, split, Observed(1, None, False))
    assert checked(encode_lines([call, timing])).unusable == []


def request(data):
    """A request is refused by name, or goes on as one that the proxy would read the same way."""
    if data:
        wire_format = FORMATS[PATHS[data[0] % len(PATHS)]]
        with contextlib.suppress(BadRequest):
            first = parse_request(wire_format, data[1:])
            again = parse_request(wire_format, first.body)
            assert (again.model, again.streamed, again.added_usage) == (first.model, first.streamed, False)


TARGETS = {"events": events, "reply": reply, "request": request}


def _reply_seed(recording):
    framing = FRAMINGS.index(framing_of(recording["content_type"].encode()))
    return bytes([PATHS.index(recording["path"]), framing, 100]) + recording["body"]


_CALL = call(input_tokens=9, cached_tokens=2, sent_at="2026-12-01T09:59:00Z", credential="key", outcome="ok")
_TIERED = price(per_second="0.0004", per_million_input=2, tiers=[{"above_input_tokens": 5, "per_million_input": "3"}])
SEEDS = {
    "events": [
        ndjson(_CALL, timing(_CALL, queued_ms=3.1, decode_tps=41.7), _TIERED),
        ndjson(_CALL | {"type": "throttle", "status": 429}, {"type": "void", "import_id": "i"}),
    ],
    "reply": [_reply_seed(recording) for recording in RECORDINGS.values()],
    "request": [bytes([PATHS.index(each["path"])]) + ndjson(each["request"]) for each in RECORDINGS.values()],
}
