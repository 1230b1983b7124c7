"""Reloads, drains, readiness, the cap on memory, and TLS."""

import asyncio
import signal

import aiohttp
import pytest
import trustme

from fleetmeter.runtime.reloads import live_part
from fleetmeter_core.errors import FleetmeterError
from tests.support.processes import fleetmeter, free_port
from tests.support.proxies import (
    CHAT,
    LAST_EVENTS,
    STREAM,
    WORD,
    RunningProxy,
    begin,
    certificate,
    eventually,
    hold_replies,
    proxy_process,
    proxy_settings,
    queue_depth,
    spooled_calls,
    stream_reply,
    trusting,
)

LARGE = CHAT | {"padding": "x" * 100_000}


def upstream_toml(server, slots):
    return f'[[upstream]]\nname = "a"\nurl = "{server.url}"\nslots = {slots}\n'


async def readiness(http, proxy):
    async with http.get(proxy.url + "/readyz") as reply:
        return reply.status


async def test_a_reload_moves_the_calls_that_wait_and_lets_the_others_finish(tmp_path, server, other, http):
    answer = hold_replies(server)
    async with RunningProxy(tmp_path, {"url": server.url, "slots": 1}) as proxy:
        calls = [begin(http, proxy) for _ in range(4)]
        await eventually(lambda: queue_depth(proxy) == 3)
        await proxy.reload(proxy_settings(tmp_path, {"url": server.url, "slots": 2}))
        await eventually(lambda: (server.in_flight, queue_depth(proxy)) == (2, 2))
        await proxy.reload(proxy_settings(tmp_path, {"name": "new", "url": other.url}))
        await eventually(lambda: len(other.received) == 2)
        answer.set()
        assert [reply.status for reply in await asyncio.gather(*calls)] == [200] * 4
    assert sorted(call["upstream"] for call in proxy.calls()) == ["new", "new", "upstream-1", "upstream-1"]


def test_a_reload_names_what_it_cannot_apply():
    old = proxy_settings("data", "http://127.0.0.1:1")
    new = proxy_settings("data", "http://127.0.0.1:2", proxy={"port": 9, "keep_alive_s": 5}, aimd={"start": 3})
    applied, waiting = live_part("proxy", old, new)
    assert applied == proxy_settings("data", "http://127.0.0.1:2", proxy={"keep_alive_s": 5})
    assert waiting == ["proxy.port", "aimd.start"]
    with pytest.raises(FleetmeterError, match="TLS on or off"):
        live_part("proxy", old, proxy_settings("data", proxy={"cert_file": "cert.pem"}))


async def test_sighup_and_the_command_reload_and_sigterm_drains(tmp_path, server, http):
    def reload():
        return asyncio.to_thread(fleetmeter, "reload", cwd=tmp_path, check=False)

    config = tmp_path / "fleetmeter.toml"
    config.write_text(upstream_toml(server, 1))
    server.reply = stream_reply(WORD, finish := asyncio.Event(), *LAST_EVENTS)
    with proxy_process(cwd=tmp_path) as process:
        await eventually(lambda: "a: unknown kind, 1 slot, serving sim\nThe proxy is at" in process.output)
        calls = [begin(http, process, STREAM) for _ in range(10)]
        config.write_text(upstream_toml(server, 4))
        process.send(signal.SIGHUP)
        await eventually(lambda: server.in_flight == 4)

        config.write_text(upstream_toml(server, 6) + 'api_key_env = "NO_SUCH_KEY"\n')
        refused = await reload()
        assert (refused.returncode, server.in_flight) == (1, 4) and "Kept the old settings" in refused.stderr
        config.write_text(upstream_toml(server, 8))
        assert "8 slots" in (await reload()).stdout
        await eventually(lambda: server.in_flight == 8)

        process.send(signal.SIGTERM)
        await eventually(lambda: "Stopping" in process.output)
        assert await readiness(http, process) == (await begin(http, process)).status == 503
        finish.set()
        assert [(await (await call).read()).endswith(b"[DONE]\n\n") for call in calls] == [True] * 10
        assert await asyncio.to_thread(process.wait) == 0
    assert [call["outcome"] for call in spooled_calls(tmp_path / "fleetmeter-data")] == ["refused"] + ["ok"] * 10
    assert "No proxy or API is running" in (await reload()).stderr


async def test_a_load_balancer_gets_notice_and_a_stream_that_is_cut_says_why(tmp_path, server, http, never):
    server.replies = [stream_reply(WORD, never)]
    proxy = await RunningProxy(tmp_path, server.url, proxy={"shutdown_grace_s": 600}).__aenter__()
    stream = await begin(http, proxy, STREAM)
    assert await readiness(http, proxy) == 200
    stopping = asyncio.create_task(proxy.__aexit__(None, None, None))
    assert (await readiness(http, proxy), (await begin(http, proxy)).status) == (503, 200)
    last_event = asyncio.create_task(stream.content.readuntil(b"proxy_stopping"))
    proxy.hurry.set()
    await asyncio.gather(stopping, last_event)


async def test_a_proxy_that_could_serve_no_call_is_not_ready(tmp_path, server, http):
    nowhere = f"http://127.0.0.1:{free_port()}"
    async with (
        RunningProxy(tmp_path / "a", server.url, edge={"url": nowhere}) as without_keys,
        RunningProxy(tmp_path / "b", nowhere) as without_server,
    ):
        assert await readiness(http, without_keys) == await readiness(http, without_server) == 503


async def test_waiting_requests_are_capped_together_and_for_each_tenant(tmp_path, server, http):
    def call(tenant, body=LARGE):
        return begin(http, proxy, body, headers={"x-fleetmeter-tenant": tenant})

    caps = {"request_bytes_max": 110_000, "held_bytes_max": 450_000}
    async with RunningProxy(tmp_path, {"url": server.url, "slots": 1}, proxy=caps) as proxy:
        for _ in range(2):
            answer = hold_replies(server)
            held = [call(tenant) for tenant in "aabb"] + [call("c", CHAT)]
            await eventually(lambda: queue_depth(proxy) == 4)
            assert [(await call(tenant)).status for tenant in "ac"] == [429, 503]
            held.pop(1).cancel()
            await eventually(lambda: queue_depth(proxy) == 3)
            held.append(call("c"))
            await eventually(lambda: queue_depth(proxy) == 4)
            answer.set()
            assert {reply.status for reply in await asyncio.gather(*held)} == {200}


async def test_tls_and_a_renewed_certificate(tmp_path, server, http):
    first, second = trustme.CA(), trustme.CA()
    settings = proxy_settings(tmp_path, server.url, proxy=certificate(tmp_path, first) | {"request_bytes_max": 2000})
    async with RunningProxy(settings) as proxy:
        assert [(await begin(http, proxy, body, ssl=trusting(first))).status for body in (CHAT, LARGE)] == [200, 413]
        (tmp_path / "key.pem").write_text("half of a key")
        with pytest.raises(FleetmeterError, match="as PEM"):
            await proxy.reload(settings)
        assert (await begin(http, proxy, ssl=trusting(first))).status == 200
        certificate(tmp_path, second)
        await proxy.reload(settings)
        assert (await begin(http, proxy, ssl=trusting(second))).status == 200
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await begin(http, proxy, ssl=trusting(first))
