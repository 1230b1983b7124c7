"""Streamed chat calls to one server, read with the proxy's own meter."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from time import monotonic

import msgspec

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.traffic import Call, Timing
from fleetmeter_producers.proxy.http import Headers
from fleetmeter_producers.proxy.upstreams import Server
from fleetmeter_producers.wire.figures import Observed, fill_speeds, fill_tokens
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.meter import Meter, framing_of
from fleetmeter_producers.wire.request import ModelRequest, parse_request

_CHAT = FORMATS["/v1/chat/completions"]
_QUOTED_BYTES_MAX = 200


class Reply:
    """One call's reply as it arrives."""

    def __init__(self, request: ModelRequest, server: Server) -> None:
        self.sent_at = self.ended_at = monotonic()
        self.meter = Meter(_CHAT.parser(), "sse")
        # Set at the first output, or at the end if there is none.
        self.began = asyncio.Event()
        self._request, self._server = request, server
        self._ended = asyncio.Event()
        self._failure: Exception | None = None
        self._status = 0

    @property
    def first_token_s(self) -> float:
        return (self.meter.first_output_at or self.ended_at) - self.sent_at

    @property
    def prompt_tokens(self) -> int:
        return self.meter.reading.input_tokens or self._request.guess_input_tokens() or 0

    @property
    def uncached_tokens(self) -> int:
        return self.prompt_tokens - (self.meter.reading.cached_tokens or 0)

    @property
    def decode_tps(self) -> float | None:
        call = Call(id="", node="", provider="", model="", tenant="", ended_at=datetime.now(UTC))
        timing = Timing(id="")
        fill_tokens(call, self._request, self.meter.reading)
        fill_speeds(timing, call, self.meter, Observed(self.sent_at))
        return timing.decode_tps

    async def wait(self) -> None:
        await self._ended.wait()
        if self._failure:
            raise self._failure

    def on_head(self, status: int, headers: Headers) -> None:
        self._status = status
        self.meter = Meter(_CHAT.parser(), framing_of(headers.get(b"content-type", b"")))

    def on_data(self, data: bytes, ended: bool) -> None:
        url = self._server.upstream.url
        if self._status != 200 and (data or ended):
            secret = self._server.destination.secret
            text = (data.replace(secret, b"...") if secret else data)[:_QUOTED_BYTES_MAX].decode(errors="replace")
            raise FleetmeterError(f"{url} answered a call with {self._status}: {text!r}")
        self.meter.feed(data, monotonic())
        if self.meter.arrivals:
            self.began.set()
        if ended:
            self.meter.finish(monotonic())
            if self.meter.reading.error or not (self.meter.streamed and self.meter.reading.complete):
                raise FleetmeterError(f"{url} did not stream a whole reply. Its log may say why.")
            self._end()

    def on_failure(self, error: Exception) -> None:
        self._failure = error
        self._end()

    def _end(self) -> None:
        self.ended_at = monotonic()
        self.began.set()
        self._ended.set()


class Client:
    def __init__(self, server: Server, model: str) -> None:
        self._server, self._model = server, model

    @contextlib.asynccontextmanager
    async def started(self, prompt: str, reply_tokens: int) -> AsyncIterator[Reply]:
        """Send a call, and hang up on leaving the block."""
        body = {
            "model": self._model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": reply_tokens,
            # No temperature is set, since the sampling that real calls get takes time too.
            # llama.cpp and vLLM then write all the tokens that were asked for. Other servers ignore it.
            "ignore_eos": True,
            "stream": True,
        }
        request, to = parse_request(_CHAT, msgspec.json.encode(body)), self._server.destination
        headers = to.headers + b"content-type: application/json\r\n"
        head = to.origin.head(b"POST", self._server.target(_CHAT.path.encode()), headers, len(request.body))
        connection = await to.origin.connect(fresh=True)
        try:
            reply = Reply(request, self._server)
            connection.send(head, request.body, reply)
            yield reply
        finally:
            connection.transport.abort()

    async def together(self, prompts: list[str], reply_tokens: int) -> list[Reply]:
        async with contextlib.AsyncExitStack() as stack:
            replies = [await stack.enter_async_context(self.started(prompt, reply_tokens)) for prompt in prompts]
            for reply in replies:
                await reply.wait()
        return replies

    async def call(self, prompt: str, reply_tokens: int) -> Reply:
        return (await self.together([prompt], reply_tokens))[0]
