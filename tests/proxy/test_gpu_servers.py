"""vLLM's and SGLang's names and routes, played by scripted servers in the shapes that their source gives."""

import json

import openai
import pytest

from tests.support.books import price
from tests.support.fleets import Fleet, budget
from tests.support.proxies import CHAT, RunningProxy, begin, json_reply, sglang, stream_reply, vllm

SECOND_NAME, LORA = {"id": "second"}, {"id": "sql", "root": "/adapters/sql", "parent": "sim"}
USAGE = {"usage": {"prompt_tokens": 12, "total_tokens": 12}}
WRITTEN = {"usage": {"prompt_tokens": 12, "completion_tokens": 3}}


def meta(id, prompt_tokens, completion_tokens, finished=True):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "cached_tokens": 0}
    return {"text": "Hi", "meta_info": {"id": id, "finish_reason": {"type": "stop"} if finished else None, **counts}}


@pytest.mark.parametrize(
    ("make_server", "name", "adapter"),
    [
        (lambda: vllm(SECOND_NAME, LORA), "second", None),
        (lambda: vllm(SECOND_NAME, LORA), "sql", "sql"),
        (lambda: vllm(SECOND_NAME, LORA | {"parent": "second"}), "sql", "sql"),
        (lambda: sglang("sql"), "default", None),
        (lambda: sglang("sql"), "sim:sql", "sql"),
        (lambda: sglang("sql"), "sql", None),
    ],
)
@pytest.mark.parametrize("replicas", [1, 2])
async def test_every_name_of_a_model_is_stored_as_that_model(make_server, name, adapter, replicas, tmp_path, http):
    async with make_server() as server, RunningProxy(tmp_path, *[server.url] * replicas) as proxy:
        server.reply = json_reply(WRITTEN | {"model": name})
        await begin(http, proxy, CHAT | {"model": name})
    assert [(call["model"], call.get("adapter"), call["status"]) for call in proxy.calls()] == [("sim", adapter, 200)]
    assert json.loads(server.received[0].body)["model"] == name


async def test_an_adapter_is_listed_goes_where_it_is_loaded_and_spends_its_parents_price(tmp_path):
    async with vllm() as bare, vllm(SECOND_NAME, LORA) as tuned, Fleet(tmp_path) as fleet:
        await fleet.start_coordinator()
        await fleet.decide(price(model="sim", per_million_output="100000"), budget("1"))
        proxy = await fleet.add_proxy(bare.url, tuned.url)
        assert [(await fleet.chat(proxy, model="sql", max_tokens=5)).status for _ in range(3)] == [200, 200, 402]
        listed = await (await fleet.http.get(proxy.url + "/v1/models")).json()
    assert ([model["id"] for model in listed["data"]], bare.received) == (["sim", "second", "sql"], [])


async def test_a_list_in_the_settings_keeps_other_names_out(tmp_path, http):
    async with vllm(LORA) as server, RunningProxy(tmp_path, {"url": server.url, "models": ["sql"]}) as proxy:
        assert [(await begin(http, proxy, CHAT | {"model": name})).status for name in ("sql", "sim")] == [200, 404]
    assert proxy.calls()[0]["model"] == "sim"


@pytest.mark.parametrize(
    ("make_server", "path", "reply", "tokens"),
    [
        *(
            (vllm, path, json_reply(USAGE), (12, None))
            for path in ("/v2/rerank", "/v1/score", "/pooling", "/classify", "/generative_scoring")
        ),
        (vllm, "/v2/embed", json_reply({"meta": {"billed_units": {"input_tokens": 12}}}), (12, None)),
        *(
            (vllm, path, json_reply(WRITTEN), (12, 3))
            for path in ("/invocations", "/inference/v1/generate", "/v1/chat/completions/batch", "/v1/decisions")
        ),
        (
            vllm,
            "/cohere/v2/chat",
            json_reply({"usage": {"billed_units": {"input_tokens": 12, "output_tokens": 3}}}),
            (12, 3),
        ),
        (sglang, "/v1/rerank", json_reply([{"score": 1, "meta_info": {"prompt_tokens": 6}}] * 2), (12, None)),
        (sglang, "/encode", json_reply({"embedding": [0.5], "meta_info": {"prompt_tokens": 12}}), (12, None)),
        (sglang, "/v1/classify", json_reply(USAGE), (12, None)),
        (sglang, "/generate", json_reply(meta("a", 12, 3)), (12, 3)),
        (sglang, "/generate", json_reply([meta("a", 5, 1), meta("b", 7, 2)]), (12, 3)),
        (
            sglang,
            "/generate",
            stream_reply(meta("a", 5, 1, False), meta("b", 7, 1), meta("a", 5, 2), b"data: [DONE]\n\n"),
            (12, 3),
        ),
    ],
)
async def test_each_route_that_uses_the_gpu_is_metered(make_server, path, reply, tokens, tmp_path, http):
    async with make_server() as server, RunningProxy(tmp_path, server.url, server.url) as proxy:
        server.reply = reply
        await (await begin(http, proxy, {"text": "Hello"}, path)).read()
    (call,) = proxy.calls()
    assert (call["outcome"], call["model"], call["tokens_estimated"], server.received[0].target) == (
        "ok",
        "sim",
        False,
        path,
    )
    assert (call["input_tokens"], call.get("output_tokens")) == tokens


@pytest.mark.parametrize(
    ("path", "target", "metered"),
    [
        ("/chat/completions", "/v1/chat/completions", 1),
        ("/rerank", "/v1/rerank", 1),
        ("/score", "/v1/score", 1),
        ("/detokenize", "/detokenize", 0),
    ],
)
async def test_paths_without_a_version_are_served(path, target, metered, tmp_path, http):
    async with vllm() as server, RunningProxy(tmp_path, server.url) as proxy:
        assert (await begin(http, proxy, CHAT, path)).status == 200
    assert (server.received[0].target, len(proxy.calls())) == (target, metered)


async def test_a_transcription_finds_its_model_in_the_form(tmp_path, other):
    audio = b'RIFF\r\n\r\nContent-Disposition: form-data; name="model"\r\n\r\nsim\r\n' * 5000
    async with (
        vllm({"id": "whisper", "root": "/weights/whisper"}) as server,
        RunningProxy(tmp_path, other.url, server.url) as proxy,
        openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="none") as client,
    ):
        server.reply = json_reply(
            {"text": "Four score and seven years ago", "usage": {"type": "duration", "seconds": 3}}
        )
        assert (await client.audio.transcriptions.create(model="whisper", file=("a.wav", audio))).text
    (call,) = proxy.calls()
    assert (call["model"], call["operation"], call["output_tokens"], call["tokens_estimated"]) == (
        "whisper",
        "transcription",
        7,
        True,
    )
    assert audio in server.received[0].body


async def test_a_path_without_a_parser_passes_only_where_it_is_set_and_is_metered(tmp_path, server, other, http):
    other.reply = json_reply({"data": []})
    async with RunningProxy(tmp_path, server.url, {"url": other.url, "timed_paths": ["/v1/videos"]}) as proxy:
        assert [(await begin(http, proxy, {"scene": "x"}, path)).status for path in ("/v1/videos", "/sleep")] == [
            200,
            404,
        ]
    (call,) = proxy.calls()
    assert (call["model"], call["operation"], call["upstream"]) == ("sim", "/v1/videos", "upstream-2")
    assert call["sent_at"] < call["ended_at"] and call["input_tokens"] and call["tokens_estimated"]
