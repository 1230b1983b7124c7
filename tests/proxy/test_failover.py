"""A call that has sent the client nothing goes to another server."""

import asyncio
import json

import pytest

from fleetmeter_producers.proxy import health, service, upstreams
from tests.support.proxies import (
    DIE,
    LAST_EVENTS,
    STREAM,
    WORD,
    Reply,
    RunningProxy,
    ScriptedServer,
    begin,
    eventually,
    hold_replies,
    json_reply,
    queue_depth,
    spooled,
    stream_reply,
)

FAILED = json_reply({"error": {"message": "Broken."}}, status=500)


@pytest.fixture(autouse=True)
def long_rests(monkeypatch):
    monkeypatch.setattr(health, "REST_FIRST_S", 600)


@pytest.fixture
async def pair(tmp_path, server, other):
    async with RunningProxy(tmp_path, server.url, other.url) as proxy:
        yield proxy


@pytest.mark.parametrize(
    ("locality", "status"), [("local", 500), ("local", 503), ("remote", 429), ("remote", 401), ("remote", 500)]
)
async def test_the_other_server_takes_the_calls_of_one_that_fails(locality, status, tmp_path, server, other, http):
    server.reply = json_reply({}, status=status)
    async with RunningProxy(tmp_path, *({"url": each.url, "locality": locality} for each in (server, other))) as proxy:
        replies = [await begin(http, proxy) for _ in range(20)]
    failed, served = ([call for call in proxy.calls() if call["outcome"] == outcome] for outcome in ("error", "ok"))
    assert [reply.headers["x-fleetmeter-call-id"] for reply in replies] == [call["id"] for call in served]
    assert len(server.received) == health.FAILURES_BEFORE_REST
    assert [(call["upstream"], call["status"]) for call in failed] == [("upstream-1", status)] * 3
    assert not [call for call in failed if {"sent_at", "input_tokens", "output_tokens"} & call.keys()]
    assert {call["id"] for call in failed} <= {call.get("retry_of") for call in served}
    assert len(spooled(tmp_path, "throttle")) == (0 if status == 401 else 3)


@pytest.mark.parametrize(
    "failure",
    [
        pytest.param(Reply([DIE]), id="it dies"),
        pytest.param(stream_reply(b"", 0.02, DIE), id="it dies after its head"),
        pytest.param(stream_reply({"error": {"code": 500}}, b"data: [DONE]\n\n"), id="its first event is an error"),
    ],
)
async def test_a_stream_that_fails_before_its_first_event_goes_elsewhere(failure, server, other, pair, http):
    server.reply, other.reply = failure, stream_reply(WORD, *LAST_EVENTS)
    text = await (await begin(http, pair, STREAM)).text()
    assert (text.count("word"), "error" in text) == (1, False)
    assert [(call["outcome"], call.get("input_tokens")) for call in pair.calls()] == [("error", None), ("ok", 10)]


@pytest.mark.parametrize("status", [400, 403, 404, 413, 422])
async def test_the_clients_own_error_is_not_retried_and_rests_nobody(status, server, other, pair, http):
    server.reply = other.reply = json_reply({}, status=status)
    assert [(await begin(http, pair)).status for _ in range(8)] == [status] * 8
    assert (len(server.received), len(other.received)) == (4, 4)


async def test_a_reply_that_has_begun_is_not_retried(server, other, pair, http):
    server.reply = stream_reply(WORD, {"error": {"code": 500}})
    assert "error" in await (await begin(http, pair, STREAM)).text()
    assert not other.received


async def test_an_outage_is_not_multiplied(tmp_path, server, other, http):
    async with ScriptedServer() as third, ScriptedServer() as fourth:
        servers = (server, other, third, fourth)
        for each in servers:
            each.reply = FAILED
        async with RunningProxy(tmp_path, *(each.url for each in servers)) as proxy:
            assert await (await begin(http, proxy)).json() == {"error": {"message": "Broken."}}
            assert sum(len(each.received) for each in servers) == 3
            assert {(await begin(http, proxy)).status for _ in range(49)} == {500}
    assert sum(len(each.received) for each in servers) == len(proxy.calls()) <= 50 + 2 * len(servers)


async def test_calls_that_wait_leave_the_queue_of_a_server_that_rests(server, other, pair, http):
    server.reply = json_reply({}, status=500, after=(fail := asyncio.Event()))
    answer = hold_replies(other)
    calls = [begin(http, pair) for _ in range(30)]
    await eventually(lambda: queue_depth(pair) == 26)
    fail.set()
    await eventually(lambda: pair.upstreams.servers["upstream-1"].health.state == "resting" and not server.in_flight)
    sent = len(server.received)
    answer.set()
    assert {reply.status for reply in await asyncio.gather(*calls)} == {200}
    assert len(server.received) == sent


async def test_a_server_is_tried_again_after_its_rest(tmp_path, server, other, http, monkeypatch):
    monkeypatch.setattr(health, "REST_FIRST_S", 0.05)
    server.replies = [FAILED] * 4
    async with RunningProxy(tmp_path, server.url, other.url) as proxy:
        while len(server.received) < 8:
            assert (await begin(http, proxy)).status == 200
        assert proxy.upstreams.servers["upstream-1"].health.state == "up"


async def test_a_frozen_server_loses_its_calls_and_gets_none_until_it_thaws(
    tmp_path, server, other, http, never, monkeypatch
):
    monkeypatch.setattr(service, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr(upstreams, "ASK_AGAIN_S", upstreams.ASK_AGAIN_S | {"silent": 0.02, "down": 0.02})
    async with RunningProxy(tmp_path, server.url, other.url) as proxy:
        monkeypatch.setattr(upstreams, "DISCOVERY_TIMEOUT_S", 0.3)
        server.reply = Reply([never])
        server.thawed.clear()
        assert [(await begin(http, proxy)).status for _ in range(5)] == [200] * 5
        assert len(server.received) == 1
        assert (
            'fleetmeter_upstream_up{upstream="upstream-1"} 0' in await (await http.get(proxy.url + "/metrics")).text()
        )
        server.thawed.set()
        await eventually(lambda: proxy.upstreams.servers["upstream-1"].up)


@pytest.mark.parametrize(
    ("status", "detail"), [(422, "Extra inputs are not permitted"), (400, "Unknown: stream_options")]
)
async def test_a_server_that_refuses_stream_options_is_asked_without(status, detail, server, proxy, http):
    refusal, stream = json_reply({"detail": detail}, status=status), stream_reply(WORD, LAST_EVENTS[0], LAST_EVENTS[2])
    server.reply = lambda received: refusal if b"stream_options" in received.body else stream
    for _ in range(2):
        assert "word" in await (await begin(http, proxy, STREAM)).text()
    assert ["stream_options" in json.loads(each.body) for each in server.received] == [True, False, False]
    assert [(call["outcome"], call["tokens_estimated"]) for call in proxy.calls()] == [("ok", True)] * 2


async def test_a_bad_request_does_not_turn_the_usage_of_later_streams_off(server, proxy, http):
    server.replies, server.reply = [json_reply({}, status=422)] * 2, stream_reply(WORD, *LAST_EVENTS)
    assert [(await begin(http, proxy, STREAM)).status for _ in range(2)] == [422, 200]
    assert b"include_usage" in server.received[-1].body
