"""A stream that waits is never silent for long, and the SDKs do not notice."""

import asyncio

import anthropic
import ollama
import openai
import pytest

from tests.support.proxies import (
    CHAT,
    LAST_EVENTS,
    STREAM,
    WORD,
    Reply,
    RunningProxy,
    begin,
    eventually,
    hold_replies,
    json_reply,
    stream_reply,
)

KEEP_ALIVE = b": keep-alive\n\n"
SILENCE_S = 0.1


@pytest.fixture
async def proxy(tmp_path, server):
    async with RunningProxy(tmp_path, {"url": server.url, "slots": 1}, proxy={"keep_alive_s": 0.02}) as proxy:
        yield proxy


async def test_keep_alives_come_in_the_queue_in_prefill_and_between_tokens(server, proxy, http):
    turn = hold_replies(server)
    running = begin(http, proxy)
    await eventually(lambda: server.in_flight)
    prefill, pause = asyncio.Event(), asyncio.Event()
    server.reply = stream_reply(prefill, WORD, pause, *LAST_EVENTS)
    reply = await begin(http, proxy, STREAM)
    assert await reply.content.readuntil(b"\n\n") == KEEP_ALIVE
    turn.set()
    assert b"keep-alive" not in await (await running).read()
    await eventually(lambda: len(server.received) == 2)
    reply.content.read_nowait()
    assert await reply.content.readuntil(b"\n\n") == KEEP_ALIVE
    prefill.set()
    await reply.content.readuntil(b'word"}}]}\n\n' + KEEP_ALIVE)
    pause.set()
    assert (await reply.read()).endswith(b"[DONE]\n\n")
    assert reply.headers["x-fleetmeter-call-id"] == proxy.calls()[1]["id"]


async def test_each_sdk_ignores_them_and_none_splits_an_event(server, proxy):
    ping = b'event: message_stop\ndata: {"type": "message_stop"}\n\n'
    line = b'{"message": {"role": "assistant", "content": "Hi"}, "done": true}\n'
    server.replies = [
        stream_reply(SILENCE_S, WORD, SILENCE_S, WORD, b"data: [DONE]\n\n"),
        stream_reply(SILENCE_S, ping[:30], SILENCE_S, ping[30:]),
        Reply([SILENCE_S, line, SILENCE_S, line], headers={"content-type": "application/x-ndjson"}),
    ]
    async with (
        openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="none") as gpt,
        anthropic.AsyncAnthropic(base_url=proxy.url, api_key="none") as claude,
    ):
        assert len([chunk async for chunk in await gpt.chat.completions.create(**STREAM)]) == 2
        assert [event.type async for event in await claude.messages.create(**STREAM, max_tokens=1)] == ["message_stop"]
    assert len([part async for part in await ollama.AsyncClient(proxy.url).chat(**CHAT, stream=True)]) == 2


async def test_an_error_after_a_keep_alive_is_an_event_that_the_sdk_raises(server, proxy):
    server.reply = json_reply({"error": {"message": "Too long."}}, status=400, after=SILENCE_S)
    async with openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="none") as gpt:
        with pytest.raises(openai.APIError, match=r"^Too long\.$"):
            [chunk async for chunk in await gpt.chat.completions.create(**STREAM)]
    assert proxy.calls()[0]["status"] == 400


async def test_an_error_before_the_first_keep_alive_keeps_its_status(tmp_path, server, http):
    server.reply = json_reply({}, status=400, after=SILENCE_S)
    async with RunningProxy(tmp_path, server.url) as proxy:
        assert (await begin(http, proxy, STREAM)).status == 400
