import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.meter import Meter, framing_of
from tests.wire.recorded import RECORDINGS, each_recording

CHAT = "/v1/chat/completions"


def read(path, framing, pieces, hide_usage=False):
    meter = Meter(FORMATS[path].parser(), framing, hide_usage=hide_usage)
    shown = b"".join(meter.feed(piece, 1) for piece in pieces) + meter.finish(1)
    return meter.reading, shown


def replay(recording, pieces, hide_usage=False):
    return read(recording["path"], framing_of(recording["content_type"].encode()), pieces, hide_usage)


def stream(path, *events):
    return read(path, "sse", [b"data: %b\n\n" % json.dumps(event).encode() for event in events])[0]


def whole(path, document):
    return read(path, "whole", [json.dumps(document).encode()])[0]


def counts(reading):
    return reading.input_tokens, reading.cached_tokens, reading.output_tokens


def all_counts(reading):
    return *counts(reading), reading.cache_write_tokens, reading.reasoning_tokens


@each_recording
def test_a_reply_gives_its_servers_counts_and_passes_unchanged(recording):
    reading, shown = replay(recording, [recording["body"]])
    assert counts(reading) == recording["counts"]
    assert reading.complete and not reading.failed
    assert shown == recording["body"]


@each_recording
@pytest.mark.parametrize("hide_usage", [False, True])
def test_one_byte_at_a_time_gives_the_same(recording, hide_usage):
    body = recording["body"]
    assert replay(recording, [bytes([byte]) for byte in body], hide_usage) == replay(recording, [body], hide_usage)


@settings(max_examples=200)
@given(st.sampled_from(sorted(RECORDINGS)), st.lists(st.floats(0, 1)), st.booleans(), st.sampled_from([b"\n", b"\r\n"]))
def test_any_split_gives_the_same(name, places, hide_usage, line_end):
    recording = RECORDINGS[name]
    body = recording["body"].replace(b"\n", line_end)
    cuts = sorted(int(place * len(body)) for place in places)
    pieces = [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]
    reading, shown = replay(recording, pieces, hide_usage)
    assert (reading, shown) == replay(recording, [body], hide_usage)
    assert counts(reading) == recording["counts"]


@pytest.mark.parametrize(
    "name", [name for name in RECORDINGS if "/chat_stream" in name or "/completions_stream" in name]
)
def test_hiding_usage_removes_only_events_without_choices(name):
    body = RECORDINGS[name]["body"]
    kept = [event + b"\n\n" for event in body.split(b"\n\n")[:-1] if b'"choices":[]' not in event]
    assert replay(RECORDINGS[name], [body], hide_usage=True)[1] == b"".join(kept)


def test_an_event_without_choices_or_usage_is_not_hidden():
    azure = b'data: {"choices":[],"prompt_filter_results":[],"usage":null}\n\n: keepalive 1/2\n\n'
    assert read(CHAT, "sse", [azure], hide_usage=True)[1] == azure


def test_openai_details():
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 50,
        "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        "completion_tokens_details": {"reasoning_tokens": 40},
    }
    assert all_counts(whole(CHAT, {"usage": usage})) == (100, 60, 50, 30, 40)
    usage = {name.replace("prompt", "input").replace("completion", "output"): value for name, value in usage.items()}
    for closing in ("completed", "incomplete", "failed"):
        reading = stream("/v1/responses", {"type": f"response.{closing}", "response": {"usage": usage}})
        assert all_counts(reading) == (100, 60, 50, 30, 40)
        assert reading.failed == (closing == "failed")


def test_anthropic_totals_replace_each_other_and_leave_the_cache_out():
    start = {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30, "output_tokens": 1}
    end = {"input_tokens": None, "output_tokens": 50, "output_tokens_details": {"thinking_tokens": 40}}
    reading = stream(
        "/v1/messages",
        {"type": "message_start", "message": {"usage": start}},
        {"type": "message_delta", "usage": {"output_tokens": 20}},
        {"type": "message_delta", "usage": end},
    )
    assert all_counts(reading) == (100, 60, 50, 30, 40)


def test_anthropic_compaction_is_added():
    steps = [
        {"type": "compaction", "input_tokens": 9000, "output_tokens": 300},
        {"type": "message", "input_tokens": 400, "output_tokens": 20},
    ]
    usage = {"input_tokens": 400, "output_tokens": 20, "iterations": steps}
    assert counts(whole("/v1/messages", {"type": "message", "usage": usage})) == (9400, None, 320)


def test_vllm_running_totals_over_two_choices_are_not_added():
    events = [
        {"choices": [{"index": index, "finish_reason": "stop"}], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}
        for index in (0, 1)
    ]
    usage = {"prompt_tokens": 9, "completion_tokens": 10, "prompt_tokens_details": {"created_cache_tokens": 8}}
    assert all_counts(stream(CHAT, *events, {"choices": [], "usage": usage})) == (9, None, 10, 8, None)


@pytest.mark.parametrize("usage", [{"prompt_tokens": 7, "total_tokens": 7}, {"total_tokens": 7}])
def test_rerank(usage):
    assert counts(whole("/v1/rerank", {"results": [], "usage": usage})) == (7, None, None)


def test_zeros_are_no_count():
    zeros = {"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}}
    assert counts(whole("/v1/embeddings", zeros)) == counts(stream(CHAT, zeros)) == (None, None, None)


def test_an_infinite_log_probability_does_not_hide_the_usage():
    reply = {"choices": [{"logprobs": [float("-inf")]}], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    assert counts(whole(CHAT, reply)) == (3, None, 2)


@pytest.mark.parametrize(
    ("path", "event"),
    [
        (CHAT, {"error": {"message": "Context size has been exceeded."}}),
        ("/v1/responses", {"type": "error", "message": "Overloaded"}),
        ("/v1/messages", {"type": "error", "error": {"type": "overloaded_error"}}),
        ("/api/chat", {"error": "the runner has stopped"}),
    ],
)
def test_an_error_in_a_stream_is_seen(path, event):
    assert stream(path, event).failed
