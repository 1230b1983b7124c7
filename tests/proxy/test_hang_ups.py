"""A client that leaves early does not choose what its call is counted as."""

import asyncio

import pytest

from tests.support.fleets import remote
from tests.support.proxies import (
    CHAT,
    LAST_EVENTS,
    STREAM,
    WORD,
    Reply,
    RunningProxy,
    begin,
    chat_reply,
    eventually,
    json_reply,
    queue_depth,
    spooled,
    stream_reply,
)

FINISH, _, DONE = LAST_EVENTS
USAGE = {"prompt_tokens": 100_000, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 99_000}}


async def leave(http, proxy, server, body=STREAM, *, after=None):
    """Hang up once the server has the call, or once the client has read `after`. Return when the proxy has noticed."""
    call = begin(http, proxy, body)
    await eventually(lambda: server.in_flight)
    (connection,) = (each for each in proxy._http.connections if each.task)
    if after:
        await (await call).content.readuntil(after)
        (await call).close()
    call.cancel()
    await eventually(lambda: connection not in proxy._http.connections)


def ending(call):
    return call["outcome"], call.get("input_tokens"), call.get("output_tokens"), call["tokens_estimated"]


@pytest.mark.parametrize("locality", ["local", "remote"])
async def test_a_client_that_leaves_at_the_finish_has_its_usage_counted(locality, tmp_path, server, http):
    server.reply = stream_reply(WORD, FINISH, gone := asyncio.Event(), {"choices": [], "usage": USAGE}, DONE)
    async with RunningProxy(tmp_path, {"url": server.url, "locality": locality}) as proxy:
        await leave(http, proxy, server, after=b'"stop"')
        gone.set()
        (call,) = await proxy.recorded()
    assert (*ending(call), call["cached_tokens"]) == ("ok", 100_000, 20, False, 99_000)


async def test_usage_that_never_comes_is_not_waited_for_long(server, proxy, http, never, monkeypatch):
    monkeypatch.setattr("fleetmeter_producers.proxy.call.USAGE_WAIT_S", 0.01)
    server.reply = stream_reply(WORD, FINISH, never)
    await leave(http, proxy, server, after=b'"stop"')
    await eventually(lambda: server.received[0].hung_up)
    assert [(call["outcome"], call["tokens_estimated"]) for call in proxy.calls()] == [("cancelled", True)]


async def test_a_local_call_with_a_choice_still_to_come_is_cancelled(server, proxy, http, never, monkeypatch):
    monkeypatch.setattr("fleetmeter_producers.proxy.call.USAGE_WAIT_S", 3600)
    server.reply = stream_reply(WORD, FINISH, never)
    await leave(http, proxy, server, STREAM | {"n": 2}, after=b'"stop"')
    await eventually(lambda: server.received[0].hung_up)


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_remote_call_is_read_to_its_end_and_keeps_its_slot(body, tmp_path, server, http):
    gone = asyncio.Event()
    server.replies = [stream_reply(WORD, gone, *LAST_EVENTS) if body is STREAM else chat_reply(after=gone)]
    async with RunningProxy(tmp_path, remote(server, slots=1)) as proxy:
        await leave(http, proxy, server, body, after=b"word" if body is STREAM else None)
        waiting = begin(http, proxy)
        await eventually(lambda: queue_depth(proxy))
        gone.set()
        await waiting
    assert [ending(call) for call in proxy.calls()] == [("cancelled", 10, 5, False), ("ok", 10, 5, False)]


async def test_a_remote_call_is_read_on_when_its_client_had_stopped_reading(tmp_path, server, http):
    padding = b": %b\n\n" % (b"x" * 2**20)
    server.reply = stream_reply(WORD, *[padding] * 40, *LAST_EVENTS)
    async with RunningProxy(tmp_path, remote(server)) as proxy:
        reply = await begin(http, proxy, STREAM)
        await eventually(lambda: any(each._backlogged for each in proxy._http.connections))
        reply.close()
        assert [ending(call) for call in await proxy.recorded()] == [("cancelled", 10, 5, False)]


@pytest.mark.parametrize("timeout_s", [0, 0.01])
async def test_a_remote_call_is_given_up_after_the_hang_up_timeout(timeout_s, tmp_path, server, http, never):
    server.reply = stream_reply(WORD, never)
    async with RunningProxy(tmp_path, remote(server, hang_up_timeout_s=timeout_s)) as proxy:
        await leave(http, proxy, server, after=b"word")
        await eventually(lambda: server.received[0].hung_up)
        assert [(call["outcome"], call["tokens_estimated"]) for call in proxy.calls()] == [("cancelled", True)]


async def test_a_stop_ends_a_call_that_is_being_read_on(tmp_path, server, http, never):
    server.reply = Reply([never])
    async with RunningProxy(tmp_path, remote(server)) as proxy:
        await leave(http, proxy, server)
    assert [(call["outcome"], call["tokens_estimated"]) for call in proxy.calls()] == [("cancelled", True)]


async def test_a_call_whose_client_has_left_goes_to_no_other_server(tmp_path, server, other, http):
    server.reply = json_reply({}, status=500, after=(gone := asyncio.Event()))
    async with RunningProxy(tmp_path, remote(server), remote(other, name="second")) as proxy:
        await leave(http, proxy, server)
        gone.set()
        await proxy.recorded()
    assert ([ending(call) for call in proxy.calls()], other.received) == ([("error", None, None, False)], [])
    assert [event["status"] for event in spooled(tmp_path, "throttle")] == [500]
