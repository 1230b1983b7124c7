"""However a call ends, it leaves exactly one row."""

import asyncio
import errno
import os
import signal
from datetime import UTC, datetime

import aiohttp
import pytest

from fleetmeter_transport.spool import writer
from tests.support.processes import free_port
from tests.support.proxies import (
    CHAT,
    DIE,
    LAST_EVENTS,
    STREAM,
    WORD,
    Reply,
    RunningProxy,
    ScriptedServer,
    begin,
    chat_reply,
    eventually,
    json_reply,
    proxy_process,
    queue_depth,
    spooled,
    spooled_calls,
    stream_reply,
)


async def three_words(http, proxy):
    reply = await begin(http, proxy, STREAM)
    for _ in range(3):
        await reply.content.readuntil(b"\n\n")
    return reply


def seconds(call):
    return (datetime.fromisoformat(call["ended_at"]) - datetime.fromisoformat(call["sent_at"])).total_seconds()


def assert_estimated(call, outcome, output_tokens):
    assert (call["outcome"], call.get("output_tokens"), call["tokens_estimated"]) == (outcome, output_tokens, True)
    assert call["input_tokens"] > 0 and seconds(call) > 0


def no_space(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


async def test_of_six_calls_four_run_and_two_wait_for_free(server, proxy, http):
    release = asyncio.Event()
    server.reply = chat_reply(after=release)
    calls = [begin(http, proxy) for _ in range(6)]
    await eventually(lambda: server.in_flight == 4 and queue_depth(proxy) == 2)
    await asyncio.sleep(0.05)
    released_at = datetime.now(UTC)
    release.set()
    await asyncio.gather(*calls)
    waited = [call for call in proxy.calls() if datetime.fromisoformat(call["sent_at"]) > released_at]
    assert (len(proxy.calls()), len(waited), server.in_flight_max) == (6, 2, 4)
    assert all(call["queued_ms"] >= 45 and call["slots"] == 4 for call in waited)


async def test_the_wait_that_a_server_reports_is_queued_and_free(server, proxy, http):
    usage = {"prompt_tokens": 9, "completion_tokens": 1}
    server.reply = json_reply({"usage": usage, "metrics": {"queue_time_ms": 200}}, after=0.25)
    began_at = datetime.now(UTC)
    await begin(http, proxy)
    (call,) = proxy.calls()
    assert call["queued_ms"] > call["server_queued_ms"] == 200
    assert (datetime.fromisoformat(call["sent_at"]) - began_at).total_seconds() >= 0.2


async def test_a_hang_up_in_the_queue(tmp_path, server, http, never):
    server.reply = Reply([never])
    async with RunningProxy(tmp_path, {"url": server.url, "slots": 1}) as proxy:
        running = begin(http, proxy)
        await eventually(lambda: server.in_flight)
        waiting = begin(http, proxy)
        await eventually(lambda: queue_depth(proxy))
        waiting.cancel()
        (call,) = await proxy.recorded()
        running.cancel()
    assert call["outcome"] == "cancelled" and call["queued_ms"] > 0
    assert not {"sent_at", "input_tokens"} & call.keys()
    assert len(server.received) == 1


@pytest.mark.parametrize(("body", "output_tokens"), [(STREAM, 0), (CHAT, None)])
async def test_a_hang_up_in_prefill(body, output_tokens, server, proxy, http, never):
    server.reply = Reply([never])
    call = begin(http, proxy, body)
    await eventually(lambda: server.in_flight)
    call.cancel()
    await eventually(lambda: server.received[0].hung_up)
    assert_estimated(*proxy.calls(), "cancelled", output_tokens)


async def test_a_hang_up_in_mid_stream(server, proxy, http, never):
    server.reply = stream_reply(WORD, WORD, WORD, never)
    (await three_words(http, proxy)).close()
    await eventually(lambda: server.received[0].hung_up)
    assert_estimated(*proxy.calls(), "cancelled", 3)


@pytest.mark.parametrize("ending", [[{"error": {"message": "Full."}}], [{"error": "Full."}, b"data: [DONE]\n\n"], []])
async def test_an_error_or_a_sudden_end_after_a_200(ending, server, proxy, http):
    server.reply = stream_reply(WORD, WORD, WORD, *ending)
    await (await three_words(http, proxy)).read()
    assert_estimated(*proxy.calls(), "error", 3)


async def test_a_server_that_dies_in_mid_stream(server, proxy, http):
    die = asyncio.Event()
    server.reply = stream_reply(WORD, WORD, WORD, die, DIE)
    reply = await three_words(http, proxy)
    die.set()
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.read()
    assert_estimated(*proxy.calls(), "error", 3)


@pytest.mark.parametrize("limit", ["stall_timeout_s", "call_timeout_s"])
async def test_a_stalled_server(limit, tmp_path, server, http, never):
    server.reply = Reply([never])
    async with RunningProxy(tmp_path, {"url": server.url, limit: 0.05}) as proxy:
        assert (await begin(http, proxy)).status == 504
        await eventually(lambda: not server.in_flight)
    assert_estimated(*proxy.calls(), "error", None)


async def test_a_server_that_is_down_costs_nothing_and_is_used_once_it_is_up(tmp_path, http):
    port = free_port()
    async with RunningProxy(tmp_path, f"http://127.0.0.1:{port}") as proxy:
        assert (await begin(http, proxy)).status == 502
        async with ScriptedServer(port=port):
            assert (await begin(http, proxy)).status == 200
    down, up = proxy.calls()
    assert (down["outcome"], down["status"], up["outcome"]) == ("error", 502, "ok")
    assert not {"sent_at", "input_tokens"} & down.keys()


@pytest.mark.parametrize(
    ("status", "kind", "throttle"),
    [
        (400, "invalid_request_error", None),
        (429, "rate_limit_exceeded", {"status": 429, "retry_after_ms": 2000}),
        (429, "insufficient_quota", {"status": 429, "out_of_money": True}),
        (529, "overloaded_error", {"status": 529}),
    ],
)
async def test_a_servers_error_passes_and_a_429_or_5xx_is_a_throttle(status, kind, throttle, tmp_path, server, http):
    error = {"error": {"type": kind}}
    server.reply = json_reply(error, status=status, headers={"retry-after": "2"})
    async with RunningProxy(tmp_path, {"name": "cloud", "url": server.url, "locality": "remote"}) as proxy:
        reply = await begin(http, proxy)
        assert (reply.status, reply.headers["retry-after"], await reply.json()) == (status, "2", error)
    (call,) = proxy.calls()
    assert (call["outcome"], call["status"], call["provider"], call.get("input_tokens")) == (
        "error",
        status,
        "cloud",
        None,
    )
    expected = [throttle | {"credential": "cloud"}] if throttle else []
    assert [{name: event[name] for name in expected[0]} for event in spooled(tmp_path, "throttle")] == expected


@pytest.mark.parametrize(
    ("document", "throttles"),
    [
        ({"error": {"code": 429}}, [{"status": 429}]),
        ({"error": {"code": "429", "type": "insufficient_quota"}}, [{"status": 429, "out_of_money": True}]),
        ([{"error": {"status": "RESOURCE_EXHAUSTED"}}], [{"status": 429}]),
        ({"object": "error", "code": 503}, [{"status": 503}]),
        ({"choices": [{"finish_reason": "error", "error": {"code": 502}}]}, [{"status": 502}]),
        ({"choices": [{"finish_reason": "abort"}]}, []),
    ],
)
async def test_a_200_whose_body_is_an_error(document, throttles, tmp_path, server, proxy, http):
    server.reply = json_reply(document)
    assert await (await begin(http, proxy)).json() == document
    assert [(call["outcome"], call.get("input_tokens")) for call in proxy.calls()] == [("error", None)]
    names = {"status", "out_of_money"}
    assert [{name: each[name] for name in names & each.keys()} for each in spooled(tmp_path, "throttle")] == throttles


async def test_a_stream_that_sglang_aborts_is_an_error_with_its_counts(server, proxy, http):
    server.reply = stream_reply(WORD, {"choices": [{"delta": {}, "finish_reason": "abort"}]}, *LAST_EVENTS[1:])
    await (await begin(http, proxy, STREAM)).read()
    (call,) = proxy.calls()
    assert (call["outcome"], call["output_tokens"], call["tokens_estimated"]) == ("error", 5, False)


@pytest.mark.parametrize(
    ("ending", "status"), [([{"error": {"code": 500, "message": "Context size has been exceeded."}}], 500), ([], 502)]
)
async def test_a_whole_reply_that_is_made_of_a_stream_fails_with_a_status(ending, status, tmp_path, http):
    async with ScriptedServer(gets={"/props": {"total_slots": 4}}) as llama, RunningProxy(tmp_path, llama.url) as proxy:
        llama.reply = stream_reply(WORD, WORD, WORD, *ending)
        reply = await begin(http, proxy, CHAT | {"n": 2})
        assert (reply.status, "error" in await reply.json()) == (status, True)
    assert_estimated(*proxy.calls(), "error", 3)


async def test_a_full_disk_refuses_new_calls_and_keeps_those_in_flight(server, proxy, http, monkeypatch):
    release = asyncio.Event()
    server.replies = [chat_reply(77, after=release)]
    running = begin(http, proxy)
    await eventually(lambda: server.in_flight)
    with monkeypatch.context() as full:
        full.setattr(os, "pwrite", no_space)
        release.set()
        assert (await running).status == 200
        assert (await begin(http, proxy)).status == (await http.get(proxy.url + "/healthz")).status == 503
        assert (len(server.received), proxy.calls()) == (1, [])
    assert [call["input_tokens"] for call in await proxy.recorded()] == [77]
    assert (await begin(http, proxy)).status == 200


async def test_a_note_that_a_full_disk_could_not_close_is_no_second_row(tmp_path, server, proxy, http, monkeypatch):
    release = asyncio.Event()
    server.replies = [chat_reply(after=release)]
    running = begin(http, proxy)
    await eventually(lambda: server.in_flight)
    (journal,) = (tmp_path / "in-flight").glob("*.ndjson")
    assert "interrupted" in journal.read_text()
    with monkeypatch.context() as full:
        full.setattr("fleetmeter_producers.proxy.journal._write", no_space)
        release.set()
        await running
    await eventually(lambda: "interrupted" not in journal.read_text())


async def test_a_nearly_full_disk_refuses_calls(server, proxy, http, monkeypatch):
    monkeypatch.setattr(writer, "RESERVE_BYTES", 2**62)
    assert (await begin(http, proxy)).status == 503
    assert not server.received


async def test_a_killed_proxys_calls_end_at_its_last_heartbeat(tmp_path, server, http, never):
    def journal():
        return "".join(path.read_text() for path in (data / "in-flight").glob("*.ndjson"))

    data = tmp_path / "fleetmeter-data"
    (tmp_path / "fleetmeter.toml").write_text(f'[[upstream]]\nname = "a"\nurl = "{server.url}"\nslots = 1\n')
    server.replies = [stream_reply(WORD, WORD, WORD, never)]
    with proxy_process(cwd=tmp_path) as process:
        reply = await three_words(http, process)
        waiting = begin(http, process)
        await eventually(
            lambda: (
                len({line[:26] for line in journal().splitlines() if line}) == 2 and 'output_tokens\\":3' in journal()
            )
        )
        async with RunningProxy(data, server.url) as neighbour:
            assert neighbour.calls() == [], "the calls of a live proxy are its own"
        process.kill()
    killed_at = datetime.now(UTC)
    reply.close()
    await asyncio.gather(waiting, return_exceptions=True)
    for _ in range(2):
        async with RunningProxy(data, server.url):
            streaming, queued = spooled_calls(data)
    assert_estimated(streaming, "interrupted", 3)
    assert datetime.fromisoformat(streaming["ended_at"]) < killed_at
    assert (queued["outcome"], queued.get("sent_at")) == ("interrupted", None)


async def test_calls_that_ended_just_before_a_kill_are_not_also_interrupted(tmp_path, server, http):
    with proxy_process("--upstream", server.url, cwd=tmp_path) as process:
        await asyncio.gather(*(begin(http, process) for _ in range(20)))
    async with RunningProxy(tmp_path / "fleetmeter-data", server.url) as proxy:
        assert [call["outcome"] for call in proxy.calls()] == ["ok"] * 20


async def test_the_journal_drops_ended_calls_and_keeps_running_ones(tmp_path, server, proxy, http, never, monkeypatch):
    monkeypatch.setattr("fleetmeter_producers.proxy.journal.REPLACE_AT_BYTES", 0)
    server.replies = [stream_reply(WORD, WORD, WORD, never)]
    running, ended = await three_words(http, proxy), await begin(http, proxy)
    (journal,) = (tmp_path / "in-flight").glob("*.ndjson")
    await eventually(lambda: ended.headers["x-fleetmeter-call-id"] not in journal.read_text())
    assert running.headers["x-fleetmeter-call-id"] in journal.read_text()


async def test_ctrl_c_lets_calls_finish_and_records_the_rest(tmp_path, server, http, never):
    (tmp_path / "fleetmeter.toml").write_text("[proxy]\nshutdown_grace_s = 2\n")
    release = asyncio.Event()
    server.replies = [chat_reply(after=release), Reply([never])]
    with proxy_process("--upstream", server.url, cwd=tmp_path) as process:
        calls = [begin(http, process), begin(http, process)]
        await eventually(lambda: server.in_flight == 2)
        process.send(signal.SIGINT)
        release.set()
        assert sorted(reply.status for reply in await asyncio.gather(*calls)) == [200, 503]
        assert (process.wait(), "Traceback" in process.output) == (0, False)
    assert [call["outcome"] for call in spooled_calls(tmp_path / "fleetmeter-data")] == ["ok", "interrupted"]


async def test_retries_are_linked_and_fingerprints_hold_across_a_fleet(tmp_path, server, http, monkeypatch):
    server.replies = [json_reply({}, status=500)]
    other = CHAT | {"messages": [{"role": "user", "content": "Another."}]}
    async with RunningProxy(tmp_path / "alone", server.url) as alone:
        for body, retries in ((CHAT, "0"), (CHAT, "1"), (CHAT, "0"), (other, "0")):
            await begin(http, alone, body, headers={"x-stainless-retry-count": retries})
    failed, retry, again, different = alone.calls()
    assert [call.get("retry_of") for call in alone.calls()] == [None, failed["id"], None, None]
    assert retry["attempt"] == 1
    assert failed["fingerprint"] == again["fingerprint"] != different["fingerprint"]
    monkeypatch.setenv("FLEETMETER_FINGERPRINT_KEY", "shared by the fleet")
    fingerprints = set()
    for node in "ab":
        async with RunningProxy(tmp_path / node, server.url) as proxy:
            await begin(http, proxy)
        fingerprints.add(proxy.calls()[0]["fingerprint"])
    assert len(fingerprints) == 1 and failed["fingerprint"] not in fingerprints
