"""The official SDKs, through the proxy, against a real llama.cpp and a real Ollama."""

import contextlib
import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pytest

from tests.support.processes import run, wait_until
from tests.support.proxies import RunningProxy, in_background
from tests.support.services import MODEL, llama_cpp
from tests.support.services.downloads import conda_program

TEXT = "Write a long story about the sea."
ASK = {"model": MODEL, "messages": [{"role": "user", "content": TEXT}], "max_tokens": 5}
GREEDY = {"extra_body": {"temperature": 0}}

on_both = pytest.mark.parametrize("front", ["llama_server", "ollama_server"], indirect=True)


@pytest.fixture
def front(request, tmp_path):
    with in_background(RunningProxy(tmp_path, request.getfixturevalue(request.param))) as proxy:
        yield proxy


def gpt(proxy):
    return openai.OpenAI(base_url=proxy.url + "/v1", api_key="none", max_retries=0)


def stored(proxy):
    calls = proxy.calls()
    assert all(call["outcome"] == "ok" and not call["tokens_estimated"] for call in calls)
    return [(call["input_tokens"], call.get("output_tokens")) for call in calls]


@on_both
@pytest.mark.filterwarnings("ignore:deprecated")
def test_openai_chat_and_completions(front):
    chat, completions = gpt(front).chat.completions, gpt(front).completions
    text = {"model": MODEL, "prompt": TEXT, "max_tokens": 5, **GREEDY}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    replies = [
        chat.create(**ASK, **GREEDY),
        list(chat.create(**ASK, **GREEDY, **usage))[-1],
        completions.create(**text),
        list(completions.create(**text, **usage))[-1],
    ]
    assert all(chunk.choices and not chunk.usage for chunk in chat.create(**ASK, **GREEDY, stream=True))
    counts = [(reply.usage.prompt_tokens, reply.usage.completion_tokens) for reply in replies]
    assert stored(front) == [*counts, counts[0]]
    assert front.calls()[1]["first_token_ms"] > 0
    assert "prompt_tps" not in front.calls()[1], "the same prompt again is a cache hit"


@on_both
def test_openai_responses(front):
    ask = {"model": MODEL, "input": TEXT, "max_output_tokens": 5}
    responses = gpt(front).responses
    replies = [responses.create(**ask), list(responses.create(**ask, stream=True))[-1].response]
    assert stored(front) == [(reply.usage.input_tokens, reply.usage.output_tokens) for reply in replies]


@on_both
def test_anthropic_messages(front):
    messages = anthropic.Anthropic(base_url=front.url, api_key="none", max_retries=0).messages
    usages = [messages.create(**ASK).usage]
    with messages.stream(**ASK) as stream:
        usages.append(stream.get_final_message().usage)
    assert stored(front) == [(u.input_tokens + (u.cache_read_input_tokens or 0), u.output_tokens) for u in usages]


@pytest.mark.parametrize("front", ["ollama_server"], indirect=True)
def test_ollamas_own_client(front):
    client, options = ollama.Client(front.url), {"num_predict": 5, "temperature": 0}
    replies = [
        client.chat(MODEL, ASK["messages"], options=options),
        list(client.chat(MODEL, ASK["messages"], options=options, stream=True))[-1],
        client.generate(MODEL, TEXT, options=options),
        list(client.generate(MODEL, TEXT, options=options, stream=True))[-1],
        client.embed(MODEL, TEXT),
    ]
    assert stored(front) == [(reply.prompt_eval_count, reply.eval_count) for reply in replies]
    first = front.calls()[0]
    assert (first["model"], first["quantization"], first["source"]) == ("smol:latest", "Q8_0", "server")
    assert first["decode_tps"] == pytest.approx(4e9 / replies[0].eval_duration, abs=0.001)


@pytest.mark.parametrize("front", ["ollama_server"], indirect=True)
def test_ollamas_command_line(front, tmp_path):
    def command(*arguments):
        return run(conda_program("ollama"), *arguments, env={"OLLAMA_HOST": front.url, "HOME": tmp_path}).stdout

    assert command("--version").startswith("ollama version is")
    assert "smol:latest" in command("list")
    assert "Q8_0" in command("show", MODEL)
    assert front.calls() == []


@pytest.mark.parametrize("front", ["ollama_server"], indirect=True)
def test_ollamas_older_embeddings_have_an_estimate_under_the_listed_name(front):
    assert ollama.Client(front.url).embeddings(f"library/{MODEL}", TEXT).embedding
    (call,) = front.calls()
    assert (call["model"], call["input_tokens"], call["tokens_estimated"]) == ("smol:latest", 9, True)


def post(url, body):
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        return reply.read()


@pytest.mark.parametrize("front", ["llama_server"], indirect=True)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "ask"),
    [
        ("chat/completions", ASK | {"n": 4}),
        ("completions", {"prompt": [f"{'So ' * (number % 3)}{number}" for number in range(16)], "max_tokens": 3}),
        ("completions", {"prompt": ["One, two", TEXT], "n": 2, "max_tokens": 8, "stop": [",", "e"]}),
        ("responses", {"input": TEXT, "n": 2, "max_output_tokens": 3}),
    ],
)
def test_several_choices_equal_llama_cpps_own_counters(path, ask, stream, front, llama_server):
    def counters():
        with urllib.request.urlopen(llama_server + "/metrics") as reply:
            page = reply.read().decode()
        return [int(re.search(rf"^llamacpp:{name}_total (\d+)", page, re.M)[1]) for name in names]

    names = ("prompt_tokens", "tokens_predicted")
    before = counters()
    post(f"{front.url}/v1/{path}", ask | {"stream": stream})
    ((input_tokens, output_tokens),) = stored(front)
    # The server's counter leaves out what it had in its cache.
    processed = input_tokens - front.calls()[0]["cached_tokens"]
    assert [before[0] + processed, before[1] + output_tokens] == counters()


@pytest.mark.parametrize("front", ["llama_server"], indirect=True)
@pytest.mark.parametrize(
    ("path", "ask"),
    [("chat/completions", ASK | {"logprobs": True}), ("completions", {"prompt": ["One, two", TEXT], "max_tokens": 4})],
)
def test_several_choices_are_the_same_as_from_llama_cpp_itself(path, ask, front, llama_server):
    def shape(url):
        reply = json.loads(post(f"{url}/v1/{path}", ask | {"n": 2, "temperature": 0}))
        for choice in reply["choices"]:
            choice["logprobs"] = choice["logprobs"] and [each["token"] for each in choice["logprobs"]["content"]]
        return reply.keys(), reply["object"], reply["choices"]

    assert shape(front.url) == shape(llama_server)


@pytest.mark.parametrize("front", ["ollama_server"], indirect=True)
def test_ollama_passes_over_max_completion_tokens(front):
    reply = gpt(front).chat.completions.create(
        model=MODEL, messages=ASK["messages"], max_completion_tokens=1, stop=["."], temperature=0
    )
    assert reply.usage.completion_tokens > 1, "the token bound may now go by this limit"


def test_embeddings_on_llama_cpp(tmp_path):
    with llama_cpp("--embeddings", "--pooling", "mean") as url, in_background(RunningProxy(tmp_path, url)) as proxy:
        reply = gpt(proxy).embeddings.create(model=MODEL, input=[TEXT, "And another."])
    assert stored(proxy) == [(reply.usage.prompt_tokens, None)]


@pytest.mark.parametrize("front", ["llama_server"], indirect=True)
def test_a_hang_up_frees_llama_cpps_slot(front, llama_server):
    def is_idle():
        with urllib.request.urlopen(llama_server + "/metrics") as reply:
            return b"requests_processing 0" in reply.read()

    endless = ASK | {"model": "any name", "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    with gpt(front).chat.completions.create(**endless, stream=True) as stream:
        for _ in range(4):
            next(stream)
    (call,) = wait_until(front.calls)
    assert (call["outcome"], call["model"], call["tokens_estimated"]) == ("cancelled", MODEL, True)
    assert call["output_tokens"] >= 3
    wait_until(is_idle, timeout_s=30)


def test_llama_cpp_with_eight_slots_runs_eight_calls(tmp_path):
    endless = ASK | {"max_tokens": 900, "stream": True, "extra_body": {"ignore_eos": True}}
    with (
        llama_cpp(slots=8) as url,
        in_background(RunningProxy(tmp_path, url)) as proxy,
        contextlib.ExitStack() as stack,
    ):
        client = gpt(proxy)
        with ThreadPoolExecutor(8) as threads:
            for stream in threads.map(lambda _: client.chat.completions.create(**endless), range(8)):
                next(stack.enter_context(stream))
        with urllib.request.urlopen(url + "/metrics") as reply:
            assert b"requests_processing 8" in reply.read()
