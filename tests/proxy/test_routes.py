"""What the proxy takes, where it sends it, and how it says no."""

import asyncio
import json

import anthropic
import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fleetmeter_producers.simulated import ServerProfile, SimulatedServer
from tests.support.proxies import CHAT, DIE, Reply, RunningProxy, ScriptedServer, eventually, json_reply

PATH = "/v1/chat/completions"
OLLAMA = {"/api/tags": {"models": [{"name": "sim:latest", "details": {"quantization_level": "Q8_0"}}]}}
BODY = json.dumps(CHAT).encode()


async def raw(proxy, data):
    """Send bytes, and return all that comes back."""
    reader, writer = await asyncio.open_connection(*proxy.url.removeprefix("http://").split(":"))
    writer.write(data)
    answer = await reader.read()
    writer.close()
    return answer


def post(*headers, body=BODY, version="1.1"):
    lines = (f"POST {PATH} HTTP/{version}", "host: 127.0.0.1", f"content-length: {len(body)}", *headers, "", "")
    return "\r\n".join(lines).encode() + body


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/slots"),
        ("GET", "/props"),
        ("GET", PATH),
        ("POST", "/completion"),
        ("POST", "/api/pull"),
        ("POST", "/v1/messages/count_tokens/../../../completion"),
        ("POST", PATH + "/"),
        ("DELETE", "/api/delete"),
        ("DELETE", "/v1/models/sim"),
    ],
)
async def test_other_paths_are_refused(method, path, server, proxy):
    answer = await raw(proxy, f"{method} {path} HTTP/1.0\r\nhost: 127.0.0.1\r\n\r\n".encode())
    assert answer.startswith(b"HTTP/1.1 404") and b"passes on only" in answer
    assert (server.received, proxy.calls()) == ([], [])


async def test_token_counts_and_model_lists_pass_unmetered(tmp_path):
    async with (
        ScriptedServer(json_reply({"input_tokens": 12}), models=["sim:latest"], gets=OLLAMA) as server,
        RunningProxy(tmp_path, server.url) as proxy,
        anthropic.AsyncAnthropic(base_url=proxy.url, api_key="none") as claude,
        openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="none") as gpt,
    ):
        assert (await claude.messages.count_tokens(**CHAT)).input_tokens == 12
        assert [model.id async for model in claude.models.list()] == ["sim:latest"]
        assert [model.id async for model in gpt.models.list()] == ["sim:latest"]
        assert (await gpt.models.retrieve("sim")).id == "sim:latest"
        (tag,) = (await ollama.AsyncClient(proxy.url).list()).models
        assert (tag.model, tag.details.quantization_level) == ("sim:latest", "Q8_0")
    assert proxy.calls() == []


async def test_each_sdk_raises_its_own_exception(tmp_path, server):
    async with (
        RunningProxy(tmp_path, {"url": server.url, "models": ["other"]}) as proxy,
        anthropic.AsyncAnthropic(base_url=proxy.url, api_key="none") as claude,
        openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="none") as gpt,
    ):
        with pytest.raises(openai.NotFoundError) as raised:
            await gpt.chat.completions.create(**CHAT)
        assert raised.value.code == "model_not_found"
        with pytest.raises(openai.BadRequestError, match="cannot be metered"):
            await gpt.responses.create(model="other", input="Hi", background=True)
        with pytest.raises(anthropic.NotFoundError) as raised:
            await claude.messages.create(**CHAT, max_tokens=1)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "not_found_error")
        with pytest.raises(ollama.ResponseError, match=r"^No node serves the model 'sim'"):
            await ollama.AsyncClient(proxy.url).chat(**CHAT)
    assert [(call["outcome"], call["status"]) for call in proxy.calls()] == [
        ("refused", s) for s in (404, 400, 404, 404)
    ]


async def test_each_sdk_raises_when_a_stream_breaks_off(server, proxy):
    async def drain(stream):
        return [event async for event in await stream]

    server.reply = Reply([b": waiting\n\n", DIE], headers={"content-type": "text/event-stream"})
    async with openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="none") as gpt:
        with pytest.raises(openai.APIError, match="broke off"):
            await drain(gpt.chat.completions.create(**CHAT, stream=True))
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key="none") as claude:
        with pytest.raises(anthropic.APIStatusError, match="broke off"):
            await drain(claude.messages.create(**CHAT, max_tokens=1, stream=True))
    server.reply = Reply(
        [b'{"message": {"role": "assistant"}}\n', DIE], headers={"content-type": "application/x-ndjson"}
    )
    with pytest.raises(ollama.ResponseError, match="broke off"):
        await drain(ollama.AsyncClient(proxy.url).chat(**CHAT, stream=True))


async def test_a_call_goes_to_the_server_that_lists_its_model(tmp_path, server, http):
    async with (
        ScriptedServer(models=["claude-x-20260101"]) as cloud,
        RunningProxy(
            tmp_path,
            {"url": server.url, "node": "card-2", "hardware": "H200", "quantization": "fp8"},
            {"name": "cloud", "url": cloud.url + "/api/v3", "locality": "remote", "models": ["claude-x-20260101"]},
        ) as proxy,
    ):
        for model in ("sim", "claude-x", "typo"):
            await http.post(proxy.url + PATH, json=CHAT | {"model": model}, headers={"x-fleetmeter-tenant": "acme"})
    fields = ("tenant", "node", "provider", "model", "locality", "hardware", "quantization", "status")
    assert [tuple(call.get(field) for field in fields) for call in proxy.calls()] == [
        ("acme", "card-2", "local", "sim", "local", "H200", "fp8", 200),
        ("acme", "node-1", "cloud", "claude-x-20260101", "remote", None, None, 200),
        ("acme", "node-1", "local", "typo", None, None, None, 404),
    ]
    assert cloud.received[0].target == "/api/v3/chat/completions"


async def test_a_call_has_the_listed_name_whatever_the_client_typed(tmp_path, server, proxy, http):
    server.reply = json_reply({"model": "sim"})
    await http.post(proxy.url + PATH, json=CHAT | {"model": "free"})
    async with SimulatedServer(ServerProfile(slots=2)) as llama, RunningProxy(tmp_path, llama.url) as second:
        await http.post(second.url + PATH, json=CHAT | {"model": "gpt-4"})
    assert sorted((call["model"], call["slots"]) for call in proxy.calls()) == [("sim", 2), ("sim", 4)]


async def test_ollamas_cache_hits_are_inferred_from_recent_prompts(tmp_path, http):
    counts = {"done": True, "prompt_eval_count": 1000, "eval_count": 1, "prompt_eval_duration": 5e8}
    history = [{"role": "user", "content": "A long history. " * 250}]
    async with (
        ScriptedServer(models=["sim:latest"], gets=OLLAMA) as server,
        RunningProxy(tmp_path, server.url) as proxy,
    ):
        server.reply = json_reply(counts)
        for messages in (history, history + CHAT["messages"], CHAT["messages"] + history):
            await http.post(proxy.url + "/api/chat", json={"model": "sim", "messages": messages})
    cold, grown, other = proxy.calls()
    assert (cold["model"], cold["quantization"], cold["slots"]) == ("sim:latest", "Q8_0", 1)
    assert cold["prompt_tps"] == other["prompt_tps"] == 2000
    assert 950 < grown["inferred_cached_tokens"] < 1000
    assert not {"prompt_tps", "cached_tokens"} & grown.keys()


async def test_metrics_count_calls_and_made_up_names_add_no_labels(tmp_path, server, proxy, http, never):
    for model in ("sim", *(f"made-up-{number}" for number in range(20))):
        await http.post(proxy.url + PATH, json=CHAT | {"model": model})
    server.reply = Reply([never])
    held = [asyncio.ensure_future(http.post(proxy.url + PATH, json=CHAT)) for _ in range(5)]
    await eventually(lambda: server.in_flight == 4 and proxy.admission.loads()[0].queue_depth)
    text = await (await http.get(proxy.url + "/metrics")).text()
    for call in held:
        call.cancel()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(each.name, each.labels.get("model"), each.labels.get("kind")): each.value for each in samples}
    assert {model for _, model, _ in values} == {"sim", "other", None}
    assert values["fleetmeter_tokens_total", "other", "input"] == 200
    assert values["fleetmeter_queue_seconds_count", "sim", None] == 1
    assert values["fleetmeter_slots_in_use", "sim", None] == 4
    assert values["fleetmeter_queue_depth", "sim", None] == 1
    assert values["fleetmeter_proxy_spool_bytes", None, None] > 0


async def test_speeds_reach_the_histograms(tmp_path, http):
    async with SimulatedServer(ServerProfile(decode_tps=400)) as server, RunningProxy(tmp_path, server.url) as proxy:
        messages = [{"role": "user", "content": "word " * 100}]
        await (await http.post(proxy.url + PATH, json={"messages": messages, "stream": True})).read()
        text = await (await http.get(proxy.url + "/metrics")).text()
    labels = '{model="sim",node="node-1",provider="local"}'
    assert f"fleetmeter_decode_tokens_per_second_sum{labels} 400.0" in text
    for name in ("first_token_seconds", "prompt_tokens_per_second"):
        assert f"fleetmeter_{name}_count{labels} 1.0" in text


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        pytest.param(post(body=b"x" * 3000)[:-2990], 413, id="announced as too large"),
        pytest.param(
            post("transfer-encoding: chunked", body=b"").replace(b"content-length: 0\r\n", b"")
            + b"bb8\r\n"
            + b"x" * 3000,
            413,
            id="too large in chunks",
        ),
        pytest.param(post("x-long: " + "x" * 70_000), 431, id="a long header"),
        pytest.param(b"POST / HTTP/1.1\r\nx: " + b"x" * 70_000, 431, id="a header without end"),
        pytest.param(
            b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: " + b"x" * 70_000,
            431,
            id="a trailer without end",
        ),
        pytest.param(post("transfer-encoding: chunked"), 400, id="two lengths"),
        pytest.param(post("content-encoding: gzip", "connection: close"), 415, id="compressed"),
        pytest.param(b"\x16\x03\x01\x02\x00", 400, id="not HTTP"),
    ],
)
async def test_a_request_past_a_limit_is_refused_at_once(request_bytes, status, tmp_path, server):
    async with RunningProxy(tmp_path, server.url, proxy={"request_bytes_max": 2000}) as proxy:
        assert (await raw(proxy, request_bytes)).startswith(b"HTTP/1.1 %d" % status)
    assert not server.received


async def test_a_long_body_from_a_caller_who_would_be_refused_is_not_read(proxy):
    from_a_web_page = post("origin: https://example.com", body=b"x" * 2**21)[:200]
    assert (await raw(proxy, from_a_web_page)).startswith(b"HTTP/1.1 403")


@pytest.mark.parametrize(
    ("request_bytes", "calls"),
    [
        pytest.param(post(version="1.0"), 1, id="HTTP/1.0"),
        pytest.param(post("expect: 100-continue", "connection: close"), 1, id="expect"),
        pytest.param(post("upgrade: h2c", "connection: upgrade, close"), 1, id="an offer of HTTP/2"),
        pytest.param(post() + post() + post("connection: close"), 3, id="pipelined"),
    ],
)
async def test_less_usual_clients_are_served(request_bytes, calls, server, proxy):
    assert (await raw(proxy, request_bytes)).count(b"Hello.") == calls
    assert [received.body for received in server.received] == [BODY] * calls
