import json

import pytest

from fleetmeter_core.deployments import Deployment
from fleetmeter_producers.proxy.admission.token_bound import token_bound_for
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.request import parse_request
from tests.wire.documented import CHAT, MESSAGES, RESPONSES

COMPLETIONS = "/v1/completions"


def deployment(server):
    """`server` is a kind of local server, or a provider."""
    is_local = server in ("llama.cpp", "ollama", "vllm")
    where = {"provider": "local", "server_kind": server} if is_local else {"provider": server, "credential": "key"}
    return Deployment(
        upstream="u", node="n", model="m", formats=frozenset(), queue_timeout_s=1, call_timeout_s=1, **where
    )


def token_bound(body, path=CHAT, servers="openai"):
    request = parse_request(FORMATS[path], body if isinstance(body, bytes) else json.dumps(body).encode())
    return token_bound_for(request, [deployment(server) for server in servers.split()])


@pytest.mark.parametrize(
    ("body", "path", "servers", "output_tokens"),
    [
        ({"max_tokens": 7}, MESSAGES, "anthropic", 7),
        ({"max_output_tokens": 7}, RESPONSES, "openai", 7),
        ({"max_tokens": 7, "max_completion_tokens": 9}, CHAT, "openai", 9),
        ({"max_tokens": 7, "n_predict": -1}, CHAT, "llama.cpp", None),
        ({"max_output_tokens": 1}, CHAT, "llama.cpp", None),
        ({"n_predict": 7}, CHAT, "llama.cpp", 7),
        ({"n_predict": 7}, CHAT, "llama.cpp vllm", None),
        ({"max_completion_tokens": 7}, CHAT, "vllm", 7),
        ({"max_completion_tokens": 7}, CHAT, "ollama", None),
        ({"max_completion_tokens": 7}, COMPLETIONS, "vllm", None),
        ({"max_tokens": 7}, RESPONSES, "vllm", None),
        ({"options": {"num_predict": 7}}, "/api/chat", "ollama", 7),
        ({"options": {"num_predict": 7}}, CHAT, "ollama", None),
        ({"max_tokens": 7}, "/api/chat", "ollama", None),
        ({"input": "a"}, "/v1/embeddings", "openai", 0),
    ],
)
def test_a_limit_counts_only_if_each_server_honours_it(body, path, servers, output_tokens):
    assert token_bound(body, path, servers).output_tokens == output_tokens


@pytest.mark.parametrize(
    ("body", "replies"),
    [
        ({"n": 3}, 3),
        ({"n": "3"}, 3),
        ({"n": "nan"}, 1),
        ({"prompt": ["a", "b"], "n": 2, "best_of": 5}, 10),
        ({"prompt": ['"a", "b"']}, 1),
        ({"prompt": [1, 2, 3]}, 1),
        ({"prompt": [[1, 2], [3] * 200_000]}, 2),
    ],
)
def test_how_many_replies_a_request_can_have(body, replies):
    assert token_bound(body, COMPLETIONS).replies == replies


def test_a_prompt_is_bounded_by_its_body_unless_the_server_adds_to_it():
    text = {"messages": [{"role": "user", "content": "x" * 1000}]}
    assert 1000 < token_bound(text | {"n": 4}).input_tokens < 1200
    assert 4000 < token_bound(text | {"n": 4}, servers="llama.cpp").input_tokens < 4800
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    assert token_bound({"messages": [{"role": "user", "content": [picture]}]}).input_tokens is None
    assert token_bound({"previous_response_id": "resp_1"}, RESPONSES).input_tokens is None
    assert token_bound(rb'{"previous_response_\u0069d": "resp_1"}', RESPONSES).input_tokens is None
    assert token_bound({"tools": [{"type": "advisor_20260301"}]}, MESSAGES).input_tokens is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"tools": [{"type": "function", "name": "web_search"}], "system": '"ttl": "1h"'}, {}),
        ({"service_tier": "priority"}, {"service_tier": "priority"}),
        ({"speed": "fast", "inference_geo": "us"}, {"service_tier": "fast", "region": "us"}),
        ({"system": [{"cache_control": {"ttl": "1h"}}]}, {"quantities": {"cache_write_1h_tokens": None}}),
        (
            {"modalities": ["text", "audio"], "messages": [{"content": [{"type": "input_audio"}]}]},
            {"quantities": {"input_audio_tokens": None, "output_audio_tokens": None}},
        ),
        ({"tools": [{"type": "web_search_20250305", "max_uses": 5}]}, {"quantities": {"web_searches": 5}}),
        ({"tools": [{"type": "file_search"}], "max_tool_calls": 2}, {"quantities": {"file_searches": 2}}),
        (
            {"tools": [{"type": "advisor_20260301", "model": "opus"}]},
            {"advisor_model": "opus", "quantities": {"advisor_calls": None}},
        ),
    ],
)
def test_the_bound_carries_the_dear_options_that_a_request_chooses(body, expected):
    bound = token_bound(body, MESSAGES)
    names = ("service_tier", "region", "advisor_model", "quantities")
    assert {name: getattr(bound, name) for name in names if getattr(bound, name)} == expected
