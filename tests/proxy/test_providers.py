"""Habits of the providers that the tests cannot run, played by a scripted server."""

import asyncio
import json
import ssl

import openai
import pytest
import trustme

from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_producers.proxy.discovery import discover
from tests.support.fleets import Fleet
from tests.support.proxies import CHAT, RunningProxy, ScriptedServer, begin, spooled, stream_reply


@pytest.mark.parametrize(
    ("path", "event", "status"),
    [
        ("/v1/messages", {"type": "error", "error": {"type": "overloaded_error"}}, 529),
        ("/v1/responses", {"type": "response.failed", "response": {"error": {"code": "rate_limit_exceeded"}}}, 429),
    ],
)
async def test_pushback_inside_a_stream_cuts_the_cap_and_costs_no_tokens(path, event, status, tmp_path, server, http):
    server.reply = stream_reply(event)
    async with RunningProxy(tmp_path, {"name": "cloud", "url": server.url, "locality": "remote"}) as proxy:
        await (await http.post(proxy.url + path, json=CHAT | {"stream": True})).read()
    (call,) = proxy.calls()
    assert (call["outcome"], call["status"], call.get("input_tokens")) == ("error", 200, None)
    assert [throttle["status"] for throttle in spooled(tmp_path, "throttle")] == [status]
    assert proxy.admission.pools.credential("cloud").cap.calls_max == {429: 11, 529: 15}[status]


@pytest.mark.parametrize(("owner", "kind"), [("vllm", "vllm"), ("organization_owner", "other")])
async def test_vllm_and_lm_studio_are_not_asked_for_other_servers_paths(owner, kind):
    asked = []

    async def get(path):
        asked.append(path)
        return {"data": [{"id": "m", "owned_by": owner}]}

    findings = await discover(Upstream(name="box", url="http://127.0.0.1:1234"), get)
    assert (findings.kind, list(findings.models), asked) == (kind, ["m"], ["/v1/models"])


async def test_geminis_and_togethers_lists_give_the_usual_names(tmp_path, http):
    async with (
        ScriptedServer(models=["models/gemini-x"]) as gemini,
        ScriptedServer(gets={"/v1/models": [{"id": "meta/llama"}]}) as together,
        RunningProxy(tmp_path, *({"url": each.url, "locality": "remote"} for each in (gemini, together))) as proxy,
    ):
        for model in ("gemini-x", "models/gemini-x", "meta/llama"):
            assert (await begin(http, proxy, CHAT | {"model": model})).status == 200
    assert [call["model"] for call in proxy.calls()] == ["gemini-x", "gemini-x", "meta/llama"]


@pytest.mark.parametrize(
    ("setting", "target"),
    [
        ({"api_version": "2024-10-21"}, "/openai/deployments/my%20gpt/chat/completions?api-version=2024-10-21"),
        ({"provider": "azure"}, "/openai/v1/chat/completions"),
    ],
)
async def test_azure_as_an_upstream_with_extra_headers(setting, target, tmp_path, server, http, monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "azure-secret")
    monkeypatch.setenv("GATE_KEY", "gate-secret")
    upstream = {"url": server.url, "locality": "remote", "models": ["my gpt"], "api_key_env": "AZURE_KEY"}
    upstream |= {"headers": {"X-Team": "ours"}, "headers_env": {"X-Gate": "GATE_KEY"}}
    async with RunningProxy(tmp_path, upstream | setting) as proxy:
        await begin(http, proxy, CHAT | {"model": "my gpt"}, headers={"api-key": "the client's", "x-team": "theirs"})
    (received,) = server.received
    sent = [received.headers.get(name) for name in ("api-key", "authorization", "x-team", "x-gate")]
    assert (received.target, sent) == (target, ["azure-secret", None, "ours", "gate-secret"])


async def test_azures_sdk_as_a_client(tmp_path, server, monkeypatch):
    async with Fleet(tmp_path) as fleet:
        await fleet.start_coordinator()
        monkeypatch.setenv("FLEETMETER_NODE_KEY", await fleet.key("node"))
        proxy = await fleet.add_proxy({"url": server.url, "models": ["sim"]})
        options = {"azure_endpoint": proxy.url, "api_version": "2024-10-21", "azure_deployment": "sim"}
        async with openai.AsyncAzureOpenAI(api_key=await fleet.key(tenant="acme"), **options) as client:
            await client.chat.completions.create(**CHAT | {"model": "ignored"})
            assert [model.id async for model in client.models.list()] == ["sim"]
    (received,) = server.received
    assert (received.target, json.loads(received.body)["model"]) == ("/v1/chat/completions", "sim")
    assert ("api-key" in received.headers, proxy.calls()[0]["tenant"]) == (False, "acme")


@pytest.mark.parametrize(
    ("locality", "no_proxy", "tunnelled"), [("remote", "", True), ("remote", "127.0.0.1", False), ("local", "", False)]
)
async def test_a_remote_upstream_is_reached_through_https_proxy(
    locality, no_proxy, tunnelled, tmp_path, http, monkeypatch
):
    async def copy(reader, writer):
        while data := await reader.read(65_536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server.url.rpartition(":")[2])
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer), return_exceptions=True)

    heads, authority, tls = [], trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with ScriptedServer(tls=tls) as server, await asyncio.start_server(tunnel, "127.0.0.1") as forward:
        for spelling in (str.lower, str.upper):
            monkeypatch.setenv(
                spelling("https_proxy"), f"http://me:p%40ss@127.0.0.1:{forward.sockets[0].getsockname()[1]}"
            )
            monkeypatch.setenv(spelling("no_proxy"), no_proxy)
        upstream = {"url": server.url, "locality": locality, "ca_file": str(tmp_path / "ca.pem")}
        async with RunningProxy(tmp_path, upstream) as proxy:
            assert (await begin(http, proxy)).status == 200
    connect = f"CONNECT {server.url.removeprefix('https://')} ".encode()
    assert {head.startswith(connect) and b"Basic bWU6cEBzcw==" in head for head in heads} == (
        {True} if tunnelled else set()
    )
