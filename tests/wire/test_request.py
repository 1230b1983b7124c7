import json
from datetime import UTC, datetime

import pytest

from fleetmeter_producers.wire.errors import retry_after_s
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.request import BadRequest, parse_request


def parse(body, path="/v1/chat/completions"):
    return parse_request(FORMATS[path], body if isinstance(body, bytes) else json.dumps(body).encode())


@pytest.mark.parametrize("options", [b"null", b"{}", b'{"include_usage": false, "other": 1}'])
def test_usage_is_turned_on_and_every_other_value_keeps_its_bytes(options):
    request = parse(b'{"stream": true, "stream_options": %b, "new": [1.10, 1e400, "\\u00e9"]}' % options)
    assert request.added_usage
    assert json.loads(request.body)["stream_options"] == (json.loads(options) or {}) | {"include_usage": True}
    assert b'[1.10, 1e400, "\\u00e9"]' in request.body


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", b'{ "model": "m" }'),
        ("/v1/chat/completions", b'{ "stream": true, "stream_options": {"include_usage": true} }'),
        ("/v1/messages", b'{ "stream": true }'),
        ("/api/chat", b'{ "model": "m" }'),
    ],
)
def test_other_requests_go_as_they_came(path, body):
    assert parse(body, path).body == body


def test_only_ollama_streams_unasked():
    assert [path for path in FORMATS if parse({}, path).streamed] == ["/api/chat", "/api/generate"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"model": "\xff"}', "`model` must be text: Invalid UTF-8"),
        pytest.param(dict.fromkeys(map(str, range(1001))), "more than 1,000 fields", id="wide"),
        pytest.param(b"{" + b'"x":0,' * 200_000 + b"never read", "more than 1,000 fields", id="wide and long"),
        pytest.param({"stream_options": {"x": "x" * 2**16}}, "longer than 64 KiB", id="long options"),
        pytest.param(b'{"x":' + b"[" * 2_000_000 + b"]" * 2_000_000 + b"}", "nested too deeply", id="deep"),
        ({"model": 3}, "`model` must be text"),
        ({"model": "m" * 513}, "longer than 512"),
        ({"stream": "true"}, "`stream` must be a boolean"),
        ({"model": "cheap", "MODEL": "dear"}, "'MODEL' as 'model'"),
        ({"background": True}, "cannot be metered"),
        ({"background": "true"}, "cannot be metered"),
    ],
)
def test_what_could_be_metered_wrongly_is_refused(body, cause):
    with pytest.raises(BadRequest, match=cause):
        parse(body)


def test_an_image_is_not_estimated_by_its_bytes():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 250_000}}
    assert 1000 < parse({"messages": [{"role": "user", "content": [image]}]}).guess_input_tokens() < 1050


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({b"retry-after": b"7"}, 7),
        ({b"retry-after": b"7", b"retry-after-ms": b"250"}, 0.25),
        ({b"retry-after": b"Tue, 01 Dec 2026 10:00:30 GMT"}, 30),
        ({b"retry-after": b"1e99"}, 86_400),
        ({b"retry-after": b"nan"}, None),
        ({b"retry-after": b"soon"}, None),
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert retry_after_s(headers, datetime(2026, 12, 1, 10, tzinfo=UTC)) == seconds


def test_a_long_body_is_read_as_a_short_one_is():
    body = {"model": "m", "stream": True, "messages": ["word " * 2**18]}
    parsed = parse(body)
    assert (parsed.model, parsed.streamed, len(parsed.prompt)) == ("m", True, 1)
    assert json.loads(parsed.body) == body | {"stream_options": {"include_usage": True}}
