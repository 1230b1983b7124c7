import json
import re
from operator import attrgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_producers.wire.assembly import AssemblingParser
from fleetmeter_producers.wire.errors import is_out_of_money, pushback_status
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.meter import DEFERRED_PIECES_MAX, Meter, framing_of
from tests.wire.documented import CHAT, DOCUMENTED, sse
from tests.wire.recorded import RECORDINGS, each_recording


def read(path, framing, pieces, hide_usage=False):
    meter = Meter(FORMATS[path].parser(), framing, hide_usage=hide_usage)
    shown = b"".join(meter.feed(piece, 1) for piece in pieces) + meter.finish(1)
    return meter.reading, shown


def replay(recording, pieces, hide_usage=False):
    return read(recording["path"], framing_of(recording["content_type"].encode()), pieces, hide_usage)


def stream(path, *events):
    return read(path, "sse", [sse(*events)])[0]


def whole(path, document):
    return read(path, "whole", [json.dumps(document).encode()])[0]


def counts(reading):
    return reading.input_tokens, reading.cached_tokens, reading.output_tokens


def all_counts(reading):
    input_tokens, cached_tokens, output_tokens = counts(reading)
    return input_tokens, cached_tokens, reading.cache_write_tokens, output_tokens, reading.reasoning_tokens


@each_recording
def test_a_reply_gives_its_servers_counts_and_passes_unchanged(recording):
    reading, shown = replay(recording, [recording["body"]])
    assert counts(reading) == recording["counts"]
    assert reading.complete and not reading.error
    assert shown == recording["body"]


@each_recording
@pytest.mark.parametrize("hide_usage", [False, True])
def test_one_byte_at_a_time_gives_the_same(recording, hide_usage):
    body = recording["body"]
    assert replay(recording, [bytes([byte]) for byte in body], hide_usage) == replay(recording, [body], hide_usage)


@each_recording
@pytest.mark.parametrize("hide_usage", [False, True])
def test_deferred_events_are_counted_and_timed_as_if_read_at_once(recording, hide_usage):
    framing = framing_of(recording["content_type"].encode())
    prompt, lazy = (Meter(FORMATS[recording["path"]].parser(), framing, hide_usage=hide_usage) for _ in range(2))
    events = re.split(rb"(?<=\n\n)" if framing == "sse" else rb"(?<=\n)", recording["body"])
    for now, event in enumerate(filter(None, events)):
        assert prompt.feed(event, now) == (event if lazy.defer(event, now) else lazy.feed(event, now))
        assert prompt.reading.closed == lazy.reading.closed
    assert prompt.finish(99) == lazy.finish(99)
    state = attrgetter("reading", "arrivals", "first_output_at", "last_output_at")
    assert state(lazy) == state(prompt)


def test_only_a_few_tokens_are_ever_unread():
    meter, token = Meter(FORMATS[CHAT].parser(), "sse"), sse({"choices": [{"delta": {"content": " word"}}]})
    meter.feed(token, 0)
    assert all(meter.defer(token, now) for now in range(1, 100))
    assert 100 - DEFERRED_PIECES_MAX < meter.reading.outputs < 100
    assert not meter.defer(token + b"data: ", 100)
    meter.catch_up()
    assert (meter.reading.outputs, meter.last_output_at) == (100, 99)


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


@pytest.mark.parametrize("reply", DOCUMENTED.values(), ids=DOCUMENTED)
def test_a_reply_in_a_documented_shape_gives_its_counts(reply):
    reading, _ = read(reply.path, reply.framing, [reply.body])
    assert all_counts(reading) == reply.counts
    assert reading.complete and not reading.error


@pytest.mark.parametrize("closing", ["completed", "incomplete", "failed"])
def test_every_closing_event_of_a_response_has_its_usage(closing):
    usage = {"input_tokens": 100, "output_tokens": 50}
    reading = stream("/v1/responses", {"type": f"response.{closing}", "response": {"usage": usage}})
    assert (counts(reading), reading.closed, bool(reading.error)) == ((100, None, 50), True, closing == "failed")


def test_a_response_names_its_model_before_it_ends():
    assert stream("/v1/responses", {"type": "response.created", "response": {"model": "gpt"}}).model == "gpt"


def test_vllms_total_replaces_the_running_counts_of_two_choices():
    events = [
        {"choices": [{"index": index, "finish_reason": "stop"}], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}
        for index in (0, 1)
    ]
    usage = {"prompt_tokens": 9, "completion_tokens": 10, "prompt_tokens_details": {"created_cache_tokens": 8}}
    assert all_counts(stream(CHAT, *events, {"choices": [], "usage": usage})) == (9, None, 8, 10, None)


def test_rerank_with_only_a_total():
    assert counts(whole("/v1/rerank", {"results": [], "usage": {"total_tokens": 7}})) == (7, None, None)


def test_zeros_are_no_count():
    zeros = {"usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}}
    assert counts(whole("/v1/embeddings", zeros)) == counts(stream(CHAT, zeros)) == (None, None, None)


def test_an_infinite_log_probability_does_not_hide_the_usage():
    reply = {"choices": [{"logprobs": [float("-inf")]}], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    assert counts(whole(CHAT, reply)) == (3, None, 2)


@pytest.mark.parametrize(
    ("path", "event", "status"),
    [
        (CHAT, {"error": {"message": "Context size has been exceeded.", "code": 500}}, 500),
        (CHAT, {"error": {"type": "server_error", "code": "server_is_overloaded"}}, 503),
        ("/v1/responses", {"type": "error", "message": "Something broke."}, None),
        ("/v1/responses", {"type": "error", "code": "slow_down"}, 429),
        ("/v1/responses", {"type": "response.failed", "response": {"error": {"code": "rate_limit_exceeded"}}}, 429),
        ("/v1/responses", {"type": "response.failed", "response": {"error": {"code": "insufficient_quota"}}}, None),
        ("/v1/messages", {"type": "error", "error": {"type": "overloaded_error"}}, 529),
        ("/v1/messages", {"type": "error", "error": {"type": "rate_limit_error"}}, 429),
        ("/api/chat", {"error": "the runner has stopped"}, None),
    ],
)
def test_an_error_in_a_stream_is_seen_and_so_is_whether_it_pushes_back(path, event, status):
    reading = stream(path, event)
    assert (bool(reading.error), pushback_status(reading.error)) == (True, status)


@pytest.mark.parametrize(
    ("error", "out_of_money"),
    [
        ({"type": "insufficient_quota", "code": None}, True),
        ({"code": "credit_balance_exhausted"}, True),
        ({"code": "organization_usage_limit_exceeded"}, True),
        ({"code": "project_spend_limit_exceeded"}, True),
        ({"code": "api_key_spend_limit_exceeded"}, True),
        ({"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, True),
        ({"type": "rate_limit_error", "code": "slow_down"}, False),
        ({"code": "rate_limit_exceeded", "message": "This is not insufficient_quota."}, False),
    ],
)
def test_which_429s_mean_that_the_money_is_spent(error, out_of_money):
    assert is_out_of_money(json.dumps({"error": error}).encode()) == out_of_money


def test_a_stream_of_tool_calls_adds_up_to_a_whole_reply():
    def piece(index, finish_reason=None, **delta):
        return {
            "object": "chat.completion.chunk",
            "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}],
        }

    parser = AssemblingParser(2)
    stream = sse(
        piece(1, role="assistant", content=None, reasoning_content="H"),
        piece(
            0, role="assistant", tool_calls=[{"index": 0, "id": "a", "function": {"name": "look", "arguments": "{"}}]
        ),
        piece(0, "tool_calls", tool_calls=[{"index": 0, "function": {"arguments": "}"}}]),
        piece(1, "stop", reasoning_content="m", content="Hi"),
    )
    Meter(parser, "sse").feed(stream, 1)
    reply = json.loads(parser.whole_reply())
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    assert reply["object"] == "chat.completion"
    assert [(choice["finish_reason"], choice["message"]) for choice in reply["choices"]] == [
        ("tool_calls", {"role": "assistant", "content": "", "tool_calls": [call]}),
        ("stop", {"role": "assistant", "content": "Hi", "reasoning_content": "Hm"}),
    ]


@pytest.mark.parametrize("status_code", [None, 503])
def test_a_generation_that_sglang_aborts_is_an_error(status_code):
    finish = {"type": "abort", "message": "The queue is full.", "status_code": status_code}
    reading = whole("/generate", {"meta_info": {"finish_reason": finish}})
    assert (bool(reading.error), pushback_status(reading.error)) == (True, status_code)
