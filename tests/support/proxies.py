"""Real proxies, and servers to put behind them. The async ones run on the test's own loop."""

import asyncio
import contextlib
import json
import ssl
import threading
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import uvloop
from aiohttp import web

from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.service import Proxy
from fleetmeter_transport.spool import spool_partitions
from tests.support.processes import DEADLINE_S, fleetmeter_daemon, free_port

CHAT = {"model": "sim", "messages": [{"role": "user", "content": "Name three fruits."}]}


def proxy_settings(data, *upstreams, **sections):
    """Settings as fleetmeter.toml would give them, on a free port. An upstream is a URL, or a table with a `url`."""
    tables = [{"url": upstream} if isinstance(upstream, str) else upstream for upstream in upstreams]
    document = {
        "data": str(data),
        "node": "node-1",
        "upstream": [{"name": f"upstream-{number}"} | table for number, table in enumerate(tables, 1)],
        **sections,
        "proxy": {"port": 0, "shutdown_grace_s": 0} | sections.get("proxy", {}),
    }
    return msgspec.convert(document, Settings)


def spooled(data, kind=None):
    """The events in a data folder's spool, as dicts. A record that was sent twice counts once, as in the ledger."""
    reads = [partition.read(0, 2**30) for partition in spool_partitions(Path(data) / "spool")]
    records = dict.fromkeys(record for read in reads if read for record in read.records)
    events = [json.loads(line) for record in records for line in record.splitlines()]
    return [event for event in events if kind in (None, event["type"])]


def spooled_calls(data):
    """Each call joined with its timing. A field that was not measured is missing."""
    timings = {timing["id"]: timing for timing in spooled(data, "timing")}
    defaults = {"outcome": "ok", "tokens_estimated": False}
    return [defaults | timings.get(call["id"], {}) | call for call in spooled(data, "call")]


async def eventually(condition):
    async with asyncio.timeout(DEADLINE_S):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


class RunningProxy(Proxy):
    """`async with RunningProxy(tmp_path, server.url, pool={...}) as proxy`, which has heard from its upstreams."""

    def __init__(self, data, *upstreams, **sections):
        super().__init__(data if isinstance(data, Settings) else proxy_settings(data, *upstreams, **sections))

    async def __aenter__(self):
        await super().__aenter__()
        await self.upstreams.ask()
        return self

    def calls(self):
        return spooled_calls(self.settings.data)

    async def recorded(self, count=1):
        """Wait until so many calls are in the spool, and return all that are."""
        await eventually(lambda: len(self.calls()) >= count)
        return self.calls()


@contextlib.contextmanager
def in_background(manager):
    """Run a proxy or server on a loop of its own, for a test that is not async."""
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        entered = asyncio.run_coroutine_threadsafe(manager.__aenter__(), loop).result()
        try:
            yield entered
        finally:
            asyncio.run_coroutine_threadsafe(manager.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def proxy_process(*arguments, cwd, env=None, port=None):
    """`fleetmeter proxy` in `cwd`, as a Daemon with a `url`."""
    port = port or free_port()
    with fleetmeter_daemon("proxy", "--port", port, *arguments, cwd=cwd, env=env) as daemon:
        daemon.url = f"http://127.0.0.1:{port}"
        daemon.wait_for_port(port)
        yield daemon


@dataclass
class Reply:
    """A step is bytes to send, seconds to wait, an asyncio.Event to wait for, or DIE. The head waits for the first."""

    steps: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})


DIE = object()


def json_reply(document, *, status=200, headers=None, after=0):
    body = json.dumps(document).encode()
    head = {"content-type": "application/json", "content-length": str(len(body))}
    return Reply([after, body], status, head | (headers or {}))


def chat_reply(input_tokens=10, output_tokens=5, *, after=0):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello."}}
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    return json_reply({"object": "chat.completion", "choices": [choice], "usage": usage}, after=after)


def stream_reply(*steps):
    """An event stream, in which a dict is one event."""
    steps = [b"data: %b\n\n" % json.dumps(step).encode() if isinstance(step, dict) else step for step in steps]
    return Reply(steps, headers={"content-type": "text/event-stream"})


@dataclass
class Received:
    target: str
    headers: dict
    body: bytes
    hung_up: bool = False
    bytes_sent: int = 0


class ScriptedServer:
    """Answers each POST with the next of `replies`, and then with `reply`: a Reply, or a function of the Received."""

    def __init__(self, *replies, models=("sim",), gets=None, port=0, tls=None):
        self.replies = list(replies)
        self.reply = chat_reply()
        self.gets = {"/v1/models": {"data": [{"id": model} for model in models]}} | (gets or {})
        self.received = []
        # While this is cleared the server answers no check.
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.in_flight = self.in_flight_max = 0
        self._port, self._tls = port, tls
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(self._server, shutdown_timeout=0.01)

    async def __aenter__(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port, ssl_context=self._tls, backlog=2048).start()
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()

    async def _handle(self, request):
        if request.method == "GET":
            await self.thawed.wait()
            return web.json_response(self.gets.get(request.path), status=200 if request.path in self.gets else 404)
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(request.path_qs, headers, await request.content.read())
        self.received.append(received)
        reply = self.replies.pop(0) if self.replies else self.reply
        self.in_flight += 1
        self.in_flight_max = max(self.in_flight_max, self.in_flight)
        try:
            return await self._play(request, received, reply(received) if callable(reply) else reply)
        except asyncio.CancelledError, ConnectionError:
            received.hung_up = True
            raise asyncio.CancelledError from None
        finally:
            self.in_flight -= 1

    async def _play(self, request, received, reply):
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        for step in reply.steps:
            if step is DIE:
                request.transport.close()
                break
            if isinstance(step, bytes):
                await response.prepare(request)
                await response.write(step)
                received.bytes_sent += len(step)
            else:
                await (step.wait() if isinstance(step, asyncio.Event) else asyncio.sleep(step))
        return response


def vllm(*cards, **options):
    """A server that lists its models as vLLM does. A card is a dict of what differs from the base model's."""
    listed = [{"id": "sim", "owned_by": "vllm", "root": "/weights/sim", "parent": None} | card for card in ({}, *cards)]
    return ScriptedServer(gets={"/v1/models": {"data": listed}}, **options)


def sglang(*adapters, slots_by_rank=()):
    """A server that lists its models as SGLang does, and like it also on Ollama's path."""
    listed = [{"id": name, "owned_by": "sglang", "root": name, "parent": "sim"} for name in adapters]
    gets = {
        "/v1/models": {"data": [{"id": "sim", "owned_by": "sglang", "root": "sim", "parent": None}, *listed]},
        "/api/tags": {"models": [{"name": "sim"}]},
    }
    loads = [{"dp_rank": rank, "max_running_requests": slots} for rank, slots in enumerate(slots_by_rank)]
    return ScriptedServer(gets=gets | ({"/v1/loads": {"loads": loads}} if loads else {}))


def hold_replies(*servers):
    """The servers answer once the event is set."""
    answer = asyncio.Event()
    for server in servers:
        server.reply = chat_reply(after=answer)
    return answer


def begin(http, proxy, body=CHAT, path="/v1/chat/completions", **options):
    return asyncio.ensure_future(http.post(proxy.url + path, json=body, **options))


def queue_depth(proxy):
    return sum(load.queue_depth for load in proxy.admission.loads())


def certificate(folder, authority, name="127.0.0.1"):
    """Write a certificate, its key and its authority's own, and return the first two as settings."""
    issued = authority.issue_cert(name)
    folder.mkdir(parents=True, exist_ok=True)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return {"cert_file": str(folder / "cert.pem"), "key_file": str(folder / "key.pem")}


def trusting(authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return context


WORD = {"choices": [{"delta": {"content": " word"}}]}
STREAM = CHAT | {"stream": True}
LAST_EVENTS = (
    {"choices": [{"delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}},
    b"data: [DONE]\n\n",
)
