"""What a provider charges for besides the token totals is kept on the call."""

from decimal import Decimal

import pytest

from tests.wire.documented import CHAT, MESSAGES, RESPONSES, chat_usage, chunk, step
from tests.wire.metered import metered, reply_with

SMALL = {"input_tokens": 10, "output_tokens": 5}
SEARCH = {"type": "web_search_call", "status": "completed", "action": {"type": "search"}}
CODE = {"type": "code_interpreter_call", "container_id": "cntr_1"}
LIFETIMES = {"ephemeral_5m_input_tokens": 300, "ephemeral_1h_input_tokens": 700}
CHARGES = ("served_model", "service_tier", "region", "quantities", "advisor_model", "reported_cost")


def charges(call):
    return {name: getattr(call, name) for name in CHARGES if getattr(call, name) is not None}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("path", "usage", "fields", "expected"),
    [
        (CHAT, SMALL, {"model": "m-2025-08-07"}, {}),
        (CHAT, SMALL, {"model": "gpt-5-2025-08-07"}, {"served_model": "gpt-5-2025-08-07"}),
        (CHAT, SMALL, {"service_tier": "priority"}, {"service_tier": "priority"}),
        (RESPONSES, SMALL, {"service_tier": "flex"}, {"service_tier": "flex"}),
        (MESSAGES, SMALL | {"service_tier": "batch", "inference_geo": "global"}, {}, {"service_tier": "batch"}),
        (
            MESSAGES,
            SMALL | {"service_tier": "standard", "speed": "fast", "inference_geo": "us"},
            {},
            {"service_tier": "fast", "region": "us"},
        ),
        (
            MESSAGES,
            SMALL | {"cache_creation_input_tokens": 1000, "cache_creation": LIFETIMES},
            {},
            {"quantities": {"cache_write_1h_tokens": 700}},
        ),
        (
            MESSAGES,
            SMALL | {"server_tool_use": {"web_search_requests": 5, "web_fetch_requests": 2}},
            {},
            {"quantities": {"web_searches": 5}},
        ),
        (
            CHAT,
            chat_usage(
                900,
                800,
                prompt_tokens_details={"audio_tokens": 700, "image_tokens": 0, "text_tokens": 200},
                completion_tokens_details={"audio_tokens": 600},
            ),
            {},
            {"quantities": {"input_audio_tokens": 700, "output_audio_tokens": 600}},
        ),
        (
            RESPONSES,
            SMALL,
            {"output": [SEARCH, SEARCH, SEARCH | {"action": {"type": "open_page"}}, CODE, CODE]},
            {"quantities": {"web_searches": 2, "code_executions": 1}},
        ),
        (CHAT, SMALL | {"cost": 0.00183}, {}, {"reported_cost": Decimal("0.00183")}),
        (CHAT, SMALL | {"cost": {"total_cost": 0.5}}, {}, {"reported_cost": Decimal("0.5")}),
        (CHAT, SMALL | {"cost_in_usd_ticks": 37_756_000}, {}, {"reported_cost": Decimal("0.0037756")}),
        (
            CHAT,
            SMALL | {"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}},
            {},
            {"reported_cost": Decimal("0.21")},
        ),
        (CHAT, SMALL | {"cost": -1}, {"service_tier": ["junk"], "model": "\0"}, {}),
    ],
)
def test_a_reply_says_what_is_charged(path, usage, fields, expected, streamed):
    call = metered(path, reply_with(path, usage, streamed=streamed, **fields))
    assert (charges(call), call.tokens_estimated) == (expected, False)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("top", "steps"),
    [
        pytest.param(
            (1700, 100),
            [
                step("message", 400, 30),
                step("advisor_message", 800, 1500) | {"model": "opus"},
                step("message", 1300, 70),
            ],
            id="an advisor",
        ),
        pytest.param(
            (800, 1500),
            [step("message", 1700, 100) | {"model": "m"}, step("fallback_message", 800, 1500) | {"model": "opus"}],
            id="a model that took over",
        ),
    ],
)
def test_a_second_models_tokens_are_kept_apart(top, steps, streamed):
    usage = {"input_tokens": top[0], "output_tokens": top[1], "iterations": steps}
    call = metered(MESSAGES, reply_with(MESSAGES, usage, streamed=streamed))
    advice = {"advisor_input_tokens": 800, "advisor_output_tokens": 1500}
    assert (call.input_tokens, call.output_tokens) == (1700, 100)
    assert charges(call) == {"advisor_model": "opus", "quantities": advice}


def test_the_tier_that_was_served_goes_before_the_one_asked_for():
    reply = reply_with(CHAT, SMALL, streamed=False, service_tier="default")
    assert metered(CHAT, reply, service_tier="priority").service_tier == "default"


def test_a_reply_that_broke_off_was_served_as_it_asked():
    assert metered(CHAT, [chunk(content="Hi")], service_tier="priority").service_tier == "priority"


def test_a_search_model_of_chat_searches_once():
    call = metered(CHAT, reply_with(CHAT, SMALL, streamed=False), web_search_options={})
    assert call.quantities == {"web_searches": 1}


def test_a_transcript_that_is_billed_by_its_length():
    call = metered("/v1/audio/transcriptions", {"text": "Hi", "usage": {"type": "duration", "seconds": 8.2}})
    assert call.quantities == {"audio_seconds": 9}
