"""What each sender's names mean, and whose call it is and where."""

import base64
from decimal import Decimal

import msgspec
import pytest

from fleetmeter_core.policy import Holder
from fleetmeter_core.settings import Settings
from fleetmeter_producers.gateways import otlp
from tests.gateways.senders import (
    NOON_S,
    as_protobuf,
    litellm_entry,
    observed,
    observer,
    reply_id,
    sdk_span,
    span,
    vllm_span,
)

ENVOY = "envoyproxy/ai-gateway"
CLAUDE = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "anthropic", "gen_ai.request.model": "claude"}
INFERRED = {"openinference.span.kind": "LLM", "llm.model_name": "claude", "llm.provider": "anthropic"}


def usage(**counts):
    return {f"gen_ai.usage.{name.replace('__', '.')}": count for name, count in counts.items()}


def token_count(**counts):
    return {f"llm.token_count.{name.replace('__', '.')}": count for name, count in counts.items()}


def fields(seen, names):
    return tuple(getattr(seen, name) for name in names.split())


CACHE = usage(cache_read__input_tokens=700, cache_creation__input_tokens=200, output_tokens=50)
INFERRED_COUNTS = token_count(prompt=1000, completion=50, total=1050, prompt_details__cache_read=700)
DIALECTS = {
    "the convention": span(CLAUDE | CACHE | usage(input_tokens=1000)),
    "a library that leaves the cache out": span(CLAUDE | CACHE | usage(input_tokens=100)),
    "JavaScript's floats": span(CLAUDE | CACHE | usage(input_tokens=1000.0)),
    "the old convention and OpenLLMetry": span(
        {"gen_ai.system": "Anthropic", "gen_ai.request.model": "claude"}
        | usage(prompt_tokens=1000, completion_tokens=50, cache_read_input_tokens=700, cache_creation_input_tokens=200)
    ),
    "OpenInference": span(INFERRED | INFERRED_COUNTS | token_count(prompt_details__cache_write=200)),
    "Envoy": span(INFERRED | INFERRED_COUNTS | token_count(prompt_details__cache_creation=200), scope=ENVOY),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect_gives_the_same_call_in_both_encodings(name):
    [seen] = observed(DIALECTS[name])
    assert otlp.translate(as_protobuf(DIALECTS[name]), observer(), is_json=False).observations == [seen]
    assert fields(seen, "provider model tenant locality") == ("anthropic", "claude", "helpdesk", "remote")
    assert fields(seen, "input_tokens cached_tokens cache_write_tokens output_tokens") == (1000, 700, 200, 50)


def test_envoy_leaves_anthropics_cache_out_even_where_the_rest_is_larger():
    [seen] = observed(span(CLAUDE | CACHE | usage(input_tokens=5000), scope=ENVOY))
    assert fields(seen, "input_tokens vantage tokens_estimated") == (5900, "gateway", False)


@pytest.mark.parametrize(
    "attributes",
    [
        {"http.request.method": "POST", "server.address": "api.openai.com"},
        CLAUDE | usage(input_tokens=9) | {"gen_ai.operation.name": "invoke_agent"},
        {"gen_ai.operation.name": "execute_tool"},
        INFERRED | token_count(prompt=9) | {"openinference.span.kind": "CHAIN"},
        {"traceloop.span.kind": "workflow", "gen_ai.request.model": "claude"} | usage(input_tokens=9),
        {"gen_ai.request.id": reply_id(1)},
    ],
)
def test_other_spans_are_passed_over(attributes):
    assert observed(span(attributes)) == []


def test_a_servers_wait_is_not_its_work():
    [seen] = observed(vllm_span(f"cmpl-{'a' * 16}-0", (100, 21), resource={"host.name": "gpu-7"}))
    assert fields(seen, "provider node response_id") == ("local", "gpu-7", f"cmpl-{'a' * 16}")
    assert seen.sent_at.timestamp() - NOON_S == pytest.approx(0.6, abs=1e-5)
    assert fields(seen, "queued_ms first_token_ms prompt_ms decode_ms decode_tps") == (500, 300, 300, 1000, 20)


def test_sglang_names_its_model_and_its_cache_hits():
    latencies = {"gen_ai.latency.e2e": 2.0, "gen_ai.latency.time_in_model_prefill": 0.1}
    counts = usage(prompt_tokens=500, cached_tokens=300, completion_tokens=9)
    [seen] = observed(span({"gen_ai.response.model": "qwen"} | latencies | counts))
    assert fields(seen, "vantage model cached_tokens prompt_tps queued_ms") == ("server", "qwen", 300, 2000, None)


SETTINGS = {
    "ingest": {
        "hosts": {"llm.example.com": "rack-2", "10.0.0.5:8001": "gpu-5b", "127.0.0.1:8002": "gpu-0", "fd00::5": "gpu-6"}
    },
    "upstream": [{"name": "east", "url": "http://127.0.0.1:9000", "locality": "remote", "provider": "azure"}],
}


@pytest.mark.parametrize(
    ("provider", "api_base", "venue"),
    [
        ("hosted_vllm", "https://gpu.example.com/v1", ("local", "gpu.example.com", "gpu.example.com:443")),
        ("openai", "http://10.0.0.5:8000/v1/", ("local", "10.0.0.5", "10.0.0.5:8000")),
        ("openai", "http://10.0.0.5:8001/v1/", ("local", "gpu-5b", "10.0.0.5:8001")),
        ("openai", "http://127.0.0.1:8002/v1", ("local", "gpu-0", "localhost:8002")),
        ("openai", "http://[fd00::5]:80/v1", ("local", "gpu-6", "fd00::5:80")),
        ("ollama_chat", "http://127.0.0.1:11434", ("local", "api-1", "localhost:11434")),
        ("openai", "https://llm.example.com/v1", ("local", "rack-2", "llm.example.com:443")),
        ("openai", "http://localhost:9000/v1", ("azure", "litellm", "east")),
        ("openai", "https://api.deepseek.com", ("deepseek", "litellm", "api.deepseek.com:443")),
        ("gemini", "https://me:pw@g.example.com/m?key=secret", ("gemini", "litellm", "g.example.com:443")),
    ],
)
def test_where_a_call_ran(provider, api_base, venue):
    [seen] = observed(litellm_entry(custom_llm_provider=provider, api_base=api_base), **SETTINGS)
    assert fields(seen, "provider node upstream") == venue


def test_whose_a_call_is_by_default_and_by_the_settings():
    metadata = {"user_api_key_alias": "ci", "user_api_key_org_id": "org", "requester_metadata": {"run": 7}}
    entry = litellm_entry(metadata=metadata, end_user="ann", request_tags=["project:atlas", "User-Agent: curl", "beta"])
    traced = sdk_span(resource={"k8s.namespace.name": "payments"}, more={"user.id": "bob"})
    tags = {"provider_key": "ci", "project": "atlas", "beta": "true"}
    assert [fields(seen, "tenant user job tags") for seen in observed(entry, traced)] == [
        ("search", "ann", None, tags),
        ("helpdesk", "bob", None, None),
    ]
    table = {
        "tenant": ["metadata.user_api_key_org_id", "k8s.namespace.name"],
        "job": ["metadata.requester_metadata.run"],
        "tags": {"app": "service.name"},
    }
    assert [fields(seen, "tenant job tags") for seen in observed(entry, traced, ingest=table)] == [
        ("org", "7", tags | {"app": "litellm"}),
        ("payments", None, {"app": "helpdesk"}),
    ]


def test_a_tenants_key_speaks_only_for_itself():
    holder = Holder("tenant", "acme", "fm_1")
    for seen in observed(sdk_span(more={"fleetmeter.tenant": "other"}), vllm_span("x"), litellm_entry(), holder=holder):
        assert fields(seen, "tenant key_id vantage") == ("acme", "fm_1", "client")


def test_the_settings_cannot_name_a_prompt():
    with pytest.raises(msgspec.ValidationError, match="may hold a prompt"):
        msgspec.convert({"ingest": {"tags": {"asked": "gen_ai.input.messages"}}}, Settings)


def test_litellms_usage_and_cost_of_a_cloud_call():
    details = {"cached_tokens": 700, "cache_creation_token_details": {"ephemeral_1h_input_tokens": 150}}
    usage_object = {
        "prompt_tokens": 1000,
        "completion_tokens": 51,
        "total_tokens": 1051,
        "prompt_tokens_details": details,
        "cache_read_input_tokens": 700,
        "cache_creation_input_tokens": 200,
        "server_tool_use": {"web_search_requests": 2},
    }
    wrapped = "resp_" + base64.b64encode(b"litellm:custom_llm_provider:a;response_id:resp_" + b"1" * 20).decode()
    cloud = {"custom_llm_provider": "anthropic", "model": "anthropic/claude", "api_base": "https://api.anthropic.com"}
    timed = {"stream": True, "start": 0, "end": 3, "completionStartTime": NOON_S + 1, "response_time": 1}
    [seen] = observed(
        litellm_entry(
            wrapped, (1000, 51), metadata={"usage_object": usage_object}, response_cost=0.021, **cloud | timed
        )
    )
    assert fields(seen, "input_tokens cached_tokens cache_write_tokens output_tokens") == (1000, 700, 200, 51)
    assert seen.quantities == {"cache_write_1h_tokens": 150, "web_searches": 2}
    assert fields(seen, "model reported_cost response_id") == ("claude", Decimal("0.021"), "resp_" + "1" * 20)
    assert fields(seen, "first_token_ms decode_tps prompt_tps") == (1000, 25, 300)


def test_a_failure_is_not_billed_for_litellms_guess_at_its_prompt():
    failed = {"tokens": (100, 0), "status": "failure", "error_information": {"error_code": "429"}}
    calls = observed(litellm_entry(**failed), litellm_entry(**failed, api_base=""))
    assert [fields(seen, "outcome status input_tokens") for seen in calls] == [
        ("error", 429, None),
        ("refused", 429, None),
    ]
    assert observed(litellm_entry(tokens=(0, 0), call_type="afile_list")) == []
