import json
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_core.events.traffic import Call, Timing
from fleetmeter_producers.wire.figures import Observed, fill_speeds, fill_tokens
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.meter import Meter
from fleetmeter_producers.wire.request import parse_request
from tests.wire.documented import CHAT, DONE, MESSAGES, RESPONSES, sse


def measure(*arrivals, path="/v1/chat/completions", **observed):
    """Each arrival is the seconds since the send, and an event or bytes."""
    request = parse_request(FORMATS[path], json.dumps({"stream": True, "prompt": "word " * 80}).encode())
    meter = Meter(FORMATS[path].parser(), "sse")
    for seconds, event in arrivals:
        meter.feed(sse(event), 100 + seconds)
    call = Call(id="c", node="n", provider="p", model="m", tenant="t", ended_at=datetime.now(UTC))
    call.operation, timing = FORMATS[path].operation, Timing(id="c")
    fill_tokens(call, request, meter.reading)
    fill_speeds(timing, call, meter, Observed(100, **observed))
    return call, timing


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def words(first_s, count, step_s=0.025):
    return [(first_s + number * step_s, delta(content=" word")) for number in range(count)]


def ending(input_tokens, output_tokens, cached=None, reasoning=None, **more):
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
    return (9, {"choices": [], "usage": usage, **more}), (9, DONE)


def test_speeds_from_llama_cpp_leave_out_the_cache_and_the_first_token():
    timings = {"cache_n": 900, "prompt_n": 100, "prompt_ms": 54.6, "predicted_n": 50, "predicted_ms": 1175}
    _, timing = measure(*words(0.212, 50), *ending(1000, 50, 900, timings=timings))
    assert (timing.source, timing.first_token_ms) == ("server", 212)
    assert (timing.prompt_tps, timing.decode_tps) == pytest.approx((1831.5, 41.7), abs=0.05)


def test_one_token_and_a_full_cache_hit_give_no_speed():
    timings = {"cache_n": 999, "prompt_n": 1, "prompt_ms": 30, "predicted_n": 1, "predicted_ms": 0.001}
    _, timing = measure(*words(0.03, 1), *ending(1000, 1, 999, timings=timings))
    assert (timing.prompt_tps, timing.decode_tps) == (None, None)


def test_speeds_from_vllm_do_not_use_its_rate_that_includes_the_prompt():
    metrics = {"queue_time_ms": 5, "time_to_first_token_ms": 500, "generation_time_ms": 1000, "tokens_per_second": 34}
    _, timing = measure(*ending(1000, 51, metrics=metrics))
    assert (timing.prompt_tps, timing.decode_tps) == (2000, 50)


def test_speeds_from_lm_studio():
    _, timing = measure(*ending(1000, 51, stats={"time_to_first_token": 0.5, "tokens_per_second": 50}))
    assert (timing.prompt_tps, timing.decode_tps) == (2000, 50)


def test_speeds_from_ollama():
    durations = {"total_duration": 4e9, "prompt_eval_duration": 5e8, "eval_duration": 1e9}
    _, timing = measure((4, {"done": True, "prompt_eval_count": 1000, "eval_count": 51, **durations}), path="/api/chat")
    assert (timing.prompt_tps, timing.decode_tps) == (2000, 50)


def test_speeds_from_the_stream():
    _, timing = measure(*words(0.5, 41), *ending(1200, 41, 200))
    assert (timing.source, timing.prompt_tps, timing.decode_tps) == ("stream", 2000, 40)


def test_a_keep_alive_or_a_role_is_no_first_token():
    _, timing = measure((0.1, b": keepalive 1/9\n\n"), (0.2, delta(role="assistant", content="")), *words(0.7, 2))
    assert timing.first_token_ms == 700


@pytest.mark.parametrize(
    ("path", "event"),
    [
        ("/v1/chat/completions", delta(reasoning_content="Hm")),
        ("/v1/chat/completions", delta(reasoning="Hm")),
        ("/v1/chat/completions", delta(tool_calls=[{"function": {"name": "look"}}])),
        ("/v1/responses", {"type": "response.reasoning_summary_text.delta", "delta": "Hm"}),
        ("/v1/responses", {"type": "response.function_call_arguments.delta", "delta": "{"}),
        ("/v1/messages", {"type": "content_block_delta", "delta": {"thinking": "Hm"}}),
        ("/v1/messages", {"type": "content_block_start", "content_block": {"type": "tool_use", "name": "look"}}),
        ("/api/chat", {"message": {"content": "", "thinking": "Hm"}}),
    ],
)
def test_reasoning_and_tool_output_are_a_first_token(path, event):
    assert measure((0.3, event), path=path)[1].first_token_ms == 300


def test_a_tool_call_sent_as_one_event_gives_no_speed():
    call = delta(tool_calls=[{"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}])
    _, timing = measure((2.3, call), *ending(103, 20))
    assert (timing.first_token_ms, timing.prompt_tps, timing.decode_tps) == (2300, None, None)


def test_hidden_reasoning_is_in_neither_speed():
    _, timing = measure(*words(5, 41), *ending(1000, 541, reasoning=500))
    assert (timing.prompt_tps, timing.decode_tps) == (None, 40)


def response(*opening, cached=0, reasoning=0):
    usage = {
        "input_tokens": 1000,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": 41 + reasoning,
        "output_tokens_details": {"reasoning_tokens": reasoning},
    }
    text = [(at_s, {"type": "response.output_text.delta", "delta": " word"}) for at_s, _ in words(0.5, 41)]
    return (
        *((0.5, event) for event in opening),
        *text,
        (9, {"type": "response.completed", "response": {"usage": usage}}),
    )


SUMMARY = {"type": "response.reasoning_summary_text.delta", "delta": "Hm"}


@pytest.mark.parametrize(
    ("arrivals", "has_speeds"),
    [
        pytest.param(response(SUMMARY, reasoning=500), False, id="a summary of reasoning"),
        pytest.param(response(SUMMARY), True, id="Ollama's whole reasoning, sent as a summary"),
        pytest.param(response(SUMMARY | {"type": "response.reasoning_text.delta"}, reasoning=1), True, id="reasoning"),
        pytest.param(
            response({"type": "response.output_item.added", "item": {"type": "web_search_call"}}), False, id="a search"
        ),
    ],
)
def test_work_that_a_response_does_not_show_gives_no_speed(arrivals, has_speeds):
    _, timing = measure(*arrivals, path=RESPONSES)
    assert (timing.first_token_ms, bool(timing.prompt_tps), bool(timing.decode_tps)) == (500, has_speeds, has_speeds)


@pytest.mark.parametrize(("block", "has_speeds"), [("tool_use", True), ("server_tool_use", False)])
def test_a_tool_that_anthropic_runs_itself_gives_no_speed(block, has_speeds):
    text = [(at_s, {"type": "content_block_delta", "delta": {"text": " word"}}) for at_s, _ in words(0.5, 41)]
    tool = {"type": "content_block_start", "content_block": {"type": block, "name": "search"}}
    end = {
        "type": "message_delta",
        "delta": {"stop_reason": "end"},
        "usage": {"input_tokens": 900, "output_tokens": 50},
    }
    _, timing = measure(*text, (2, tool), (9, end), path=MESSAGES)
    assert (bool(timing.prompt_tps), bool(timing.decode_tps)) == (has_speeds, has_speeds)


def test_a_burst_or_a_slow_client_gives_no_decode_speed():
    assert measure(*words(1, 41, step_s=0.00001), *ending(10, 41))[1].decode_tps is None
    assert measure(*words(1, 41), *ending(10, 41), held_up=True)[1].decode_tps is None


@pytest.mark.parametrize(("share", "inferred", "prompt_tps"), [(0, 0, 2000), (0.1, 100, 1800), (0.9, 900, None)])
def test_an_inferred_cache_hit_is_no_prompt_speed_and_is_not_billed(share, inferred, prompt_tps):
    call, timing = measure(*words(0.5, 9), *ending(1000, 9), repeated_share=share)
    assert (call.cached_tokens, timing.inferred_cached_tokens, timing.prompt_tps) == (None, inferred, prompt_tps)


def test_a_reported_cache_miss_is_believed_except_in_ollamas_responses():
    _, chat = measure(*words(0.5, 9), *ending(1000, 9, cached=0), repeated_share=0.9)
    assert (chat.inferred_cached_tokens, chat.prompt_tps) == (None, 2000)
    _, responses = measure(*response(), path=RESPONSES, repeated_share=0.9)
    assert (responses.inferred_cached_tokens, responses.prompt_tps) == (900, None)


@pytest.mark.parametrize(
    ("path", "events"),
    [
        (MESSAGES, [{"type": "error", "error": {"type": "overloaded_error"}}]),
        (RESPONSES, [{"type": "response.failed", "response": {"error": {"code": "invalid_prompt"}}}]),
        (CHAT, [{"error": {"message": "The prompt is too long."}}, DONE]),
    ],
)
def test_a_call_that_is_turned_away_after_a_200_has_no_tokens(path, events):
    call, _ = measure(*enumerate(events), path=path)
    assert (call.input_tokens, call.output_tokens, call.tokens_estimated) == (None, None, False)


def test_a_stream_that_broke_off_has_estimates_and_no_speeds():
    call, timing = measure(*words(0.5, 7))
    assert (call.input_tokens, call.output_tokens, call.tokens_estimated) == (101, 7, True)
    assert (timing.prompt_tps, timing.decode_tps) == (None, None)


def test_anthropics_opening_count_is_not_the_output_of_a_stream_that_broke_off():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 30, "output_tokens": 1}}}
    text = {"type": "content_block_delta", "delta": {"text": "x" * 40}}
    call, _ = measure((0, start), (1, text), (2, text), path="/v1/messages")
    assert (call.input_tokens, call.output_tokens, call.tokens_estimated) == (30, 20, True)


NAMES = """choices delta message response usage timings metrics stats type done index content tool_calls prompt_tokens
completion_tokens prompt_tokens_details cached_tokens cache_write_tokens input_tokens output_tokens iterations
cache_read_input_tokens prompt_n cache_n prompt_ms predicted_ms predicted_n tokens_per_second eval_count
prompt_eval_count eval_duration total_duration""".split()  # noqa: SIM905
NUMBERS = st.one_of(st.integers(-5, 100), st.just(10**12), st.integers(), st.floats())
JUNK = st.recursive(
    st.one_of(st.none(), st.booleans(), NUMBERS, st.text(max_size=3)),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=8,
)
COUNTED = st.fixed_dictionaries(dict.fromkeys(NAMES[12:], NUMBERS))


@settings(max_examples=120)
@given(st.lists(JUNK | COUNTED | st.fixed_dictionaries({"usage": COUNTED, "timings": COUNTED}), max_size=3))
def test_whatever_a_server_says_the_events_are_valid(events):
    for path in FORMATS:
        call, timing = measure(*enumerate(events), path=path)
        for event in (call, timing):
            assert msgspec.json.decode(msgspec.json.encode(event), type=type(event)) == event
        assert (call.cached_tokens or 0) + (call.cache_write_tokens or 0) <= (call.input_tokens or 0)
        assert (call.reasoning_tokens or 0) <= (call.output_tokens or 0)
