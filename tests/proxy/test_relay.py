"""The proxy is invisible: what goes in comes out, as it comes."""

import asyncio
import gzip
import json
import ssl

import pytest
import trustme

from tests.support.proxies import CHAT, DIE, Reply, RunningProxy, ScriptedServer, eventually, json_reply, stream_reply
from tests.wire.recorded import each_recording

PATH = "/v1/chat/completions"
WORD = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":1}}\n\n'
DONE = b"data: [DONE]\n\n"
KEY = "sk-upstream-0123456789"


@each_recording
async def test_a_recorded_reply_passes_byte_for_byte_and_leaves_its_counts(recording, server, proxy, http):
    chunks = [text.encode() for _, text in recording["chunks"]]
    server.reply = Reply(chunks, headers={"content-type": recording["content_type"]})
    reply = await http.post(proxy.url + recording["path"], json=recording["request"])
    assert await reply.read() == recording["body"]
    assert reply.headers["content-type"] == recording["content_type"]
    (call,) = proxy.calls()
    assert (call["outcome"], call["id"]) == ("ok", reply.headers["x-fleetmeter-call-id"])
    if recording["counts"][0] is None:
        assert call["tokens_estimated"] and call["input_tokens"] > 0 and call["output_tokens"] == 6
    else:
        assert not call["tokens_estimated"]
        assert tuple(call.get(f"{kind}_tokens") for kind in ("input", "cached", "output")) == recording["counts"]


async def test_each_event_arrives_before_the_next_is_made_and_the_row_before_the_last(server, proxy, http, never):
    second = asyncio.Event()
    server.reply = stream_reply(WORD, second, USAGE + DONE, never)
    reply = await http.post(proxy.url + PATH, json=CHAT | {"stream": True})
    assert await reply.content.readexactly(len(WORD)) == WORD
    second.set()
    assert await reply.content.readexactly(len(DONE)) == DONE
    assert json.loads(server.received[0].body)["stream_options"] == {"include_usage": True}
    assert [call["input_tokens"] for call in proxy.calls()] == [7]
    reply.close()
    await eventually(lambda: server.received[0].hung_up)
    assert [call["outcome"] for call in proxy.calls()] == ["ok"]


async def test_the_request_passes_but_for_the_clients_key(tmp_path, server, http, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    body = b'{ "model":"sim",  "novel": {"a": 1.50}, "messages": [{"content": "%b"}] }' % (b"long " * 400_000)
    headers = {"authorization": "Bearer mine", "x-api-key": "mine", "cookie": "mine", "x-fleetmeter-job": "mine"}
    async with RunningProxy(tmp_path, {"url": server.url + "/v1/", "api_key_env": "UPSTREAM_KEY"}) as proxy:
        await http.post(
            f"{proxy.url}{PATH}?beta=true", data=memoryview(body), headers=headers | {"anthropic-beta": "x"}
        )
    (received,) = server.received
    assert (received.target, received.body) == (f"{PATH}?beta=true", body)
    assert (received.headers["authorization"], received.headers["anthropic-beta"]) == (f"Bearer {KEY}", "x")
    assert "mine" not in str(received.headers)


async def test_anthropic_gets_its_key_in_its_own_header(tmp_path, server, http, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    upstream = {"name": "anthropic", "url": server.url, "locality": "remote", "api_key_env": "UPSTREAM_KEY"}
    async with RunningProxy(tmp_path, upstream) as proxy:
        await http.post(proxy.url + "/v1/messages", json=CHAT)
    assert server.received[0].headers["x-api-key"] == KEY
    assert "authorization" not in server.received[0].headers


@pytest.mark.parametrize(
    "echo",
    [
        Reply([b'{"error": "Wrong key ' + KEY[:9].encode(), 0.01, KEY[9:].encode() + b'"}'], 401, {"x-key": KEY}),
        Reply([gzip.compress(f"Wrong key {KEY}".encode())], 401, {"content-encoding": "gzip"}),
        stream_reply({"error": {"message": f"Wrong key {KEY}"}}),
    ],
    ids=["split", "compressed", "in a stream"],
)
async def test_the_upstreams_key_reaches_no_client_file_or_log(echo, tmp_path, server, http, monkeypatch, caplog):
    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    server.reply = echo
    async with RunningProxy(
        tmp_path, {"url": server.url, "locality": "remote", "api_key_env": "UPSTREAM_KEY"}
    ) as proxy:
        reply = await http.post(proxy.url + PATH, json=CHAT)
        text = await reply.text()
    assert "Wrong key ***" in text
    stored = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY not in f"{text}{reply.headers}{stored}{caplog.text}"
    assert "fruits" not in stored
    assert proxy.calls()[0]["credential"].startswith("upstream-1-")


@pytest.mark.parametrize("accepted", ["gzip", "identity"])
async def test_a_compressed_reply_is_metered(accepted, server, proxy, http):
    plain = b'{"usage": {"prompt_tokens": 7, "completion_tokens": 1}}'
    packed = gzip.compress(plain)
    headers = {"content-encoding": "gzip", "content-length": str(len(packed))}
    server.reply = Reply([packed[:20], 0.01, packed[20:]], headers=headers)
    reply = await http.post(proxy.url + PATH, json=CHAT, headers={"accept-encoding": accepted})
    assert await reply.read() == (packed if accepted == "gzip" else plain)
    assert reply.headers.get("content-encoding", "identity") == accepted
    assert proxy.calls()[0]["input_tokens"] == 7


async def test_usage_is_hidden_in_a_compressed_stream_too(server, proxy, http):
    headers = {"content-encoding": "gzip", "content-type": "text/event-stream"}
    server.reply = Reply([gzip.compress(WORD + USAGE + DONE)], headers=headers)
    reply = await http.post(proxy.url + PATH, json=CHAT | {"stream": True})
    assert await reply.read() == WORD + DONE


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_tls_upstream_is_verified(trusted, tmp_path, http):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    async with (
        ScriptedServer(tls=tls) as server,
        RunningProxy(tmp_path, {"url": server.url, "ca_file": str(tmp_path / "ca.pem")}) as proxy,
    ):
        reply = await http.post(proxy.url + PATH, json=CHAT)
        assert ("Hello." if trusted else "certificate is not trusted") in await reply.text()
    assert len(server.received) == trusted


async def test_a_reply_that_ends_by_closing_as_mlxs_does(tmp_path, http):
    async def serve(reader, writer):
        await reader.read(65_536)
        writer.write(
            b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n: keepalive 1/1\n\n" + WORD + USAGE + DONE
        )
        writer.close()

    async with (
        await asyncio.start_server(serve, "127.0.0.1") as server,
        RunningProxy(tmp_path, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as proxy,
    ):
        reply = await http.post(proxy.url + PATH, json=CHAT | {"stream": True})
        assert await reply.read() == b": keepalive 1/1\n\n" + WORD + DONE
    assert [(call["outcome"], call["input_tokens"]) for call in proxy.calls()] == [("ok", 7)]


async def test_a_kept_connection_that_the_server_had_closed_costs_no_call(server, proxy, http, monkeypatch):
    monkeypatch.setattr("fleetmeter_producers.proxy.relay.STALE_CONNECTION_S", 60)
    server.replies = [server.reply, Reply([DIE])]
    assert [(await http.post(proxy.url + PATH, json=CHAT)).status for _ in range(2)] == [200, 200]
    assert [call["outcome"] for call in proxy.calls()] == ["ok", "ok"]


async def test_a_redirect_does_not_lead_round_the_proxy(server, proxy, http):
    server.reply = json_reply({}, status=307, headers={"location": server.url + PATH})
    reply = await http.post(proxy.url + PATH, json=CHAT)
    assert (reply.status, len(server.received)) == (307, 1)


async def test_a_slow_client_holds_the_server_back_and_then_gets_everything(server, proxy, http):
    piece = b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % (b"x" * 65_000)
    server.reply = stream_reply(*[piece] * 1000, USAGE + DONE)
    reply = await http.post(proxy.url + PATH, json=CHAT | {"stream": True})
    sent = -1
    while sent != server.received[0].bytes_sent:
        sent = server.received[0].bytes_sent
        await asyncio.sleep(0.1)
    # What has been sent is in the kernel's buffers.
    assert sent < 500 * len(piece)
    assert len(await reply.read()) == 1000 * len(piece) + len(DONE)
