"""Chat Completions as llama.cpp speaks them, or as a cloud provider does, on loopback."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, Self

import msgspec
from aiohttp import web

from fleetmeter_producers.simulated.engine import Engine, Generation, ServerProfile

Json = dict[str, Any]

_encode = msgspec.json.encode


class _ChatMessage(msgspec.Struct):
    role: str
    content: Any = None


class _Chat(msgspec.Struct):
    messages: list[_ChatMessage]
    model: str = ""
    stream: bool = False
    stream_options: Json = {}
    max_tokens: int | None = None
    max_completion_tokens: int | None = None


class SimulatedServer:
    """Use it as `async with SimulatedServer(Profile(slots=2)) as server`, and call `server.url`."""

    def __init__(self, profile: ServerProfile | None = None, *, port: int = 0) -> None:
        self.profile = profile or ServerProfile()
        self.url = ""
        # Calls in flight, waiting ones included, and how the others ended.
        self.in_flight = self.in_flight_max = 0
        self.completed = self.cancelled = 0
        self._port = port
        self._engine = Engine(self.profile)
        self._cloud = self.profile.cloud_calls_max is not None
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._models)
        if not self._cloud:
            app.router.add_get("/props", self._props)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._runner.cleanup()

    async def _models(self, request: web.Request) -> web.Response:
        meta = {"n_ctx": self.profile.context_window}
        about = {"owned_by": "simulated"} if self._cloud else {"owned_by": "llamacpp", "meta": meta}
        models = [{"id": model, "object": "model", "created": 0, **about} for model in self.profile.models]
        return web.json_response({"object": "list", "data": models})

    async def _props(self, request: web.Request) -> web.Response:
        settings = {"n_ctx": self.profile.context_window}
        return web.json_response({"total_slots": self.profile.slots, "default_generation_settings": settings})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        try:
            chat = msgspec.json.decode(await request.read(), type=_Chat)
        except msgspec.DecodeError as error:
            return _error(400, "invalid_request_error", str(error))
        if refusal := self._refusal(request):
            return refusal
        self.in_flight += 1
        self.in_flight_max = max(self.in_flight_max, self.in_flight)
        completed = False
        try:
            response = await self._answer(request, chat)
            completed = True
        except ConnectionError:
            response = web.Response()
        finally:
            self.in_flight -= 1
            self.completed += completed
            self.cancelled += not completed
        return response

    def _refusal(self, request: web.Request) -> web.Response | None:
        profile = self.profile
        if profile.api_key and request.headers.get("authorization") != f"Bearer {profile.api_key}":
            return _error(401, "invalid_api_key", "Wrong key.")
        if profile.cloud_calls_max is None or self.in_flight < profile.cloud_calls_max:
            return None
        response = _error(429, "rate_limit_exceeded", "Too many calls at once.")
        if profile.retry_after_s is not None:
            response.headers["retry-after"] = f"{profile.retry_after_s:g}"
        return response

    async def _answer(self, request: web.Request, chat: _Chat) -> web.StreamResponse:
        prompt = [word for message in chat.messages for word in (message.role, *str(message.content or "").split())]
        reply_tokens = chat.max_tokens or chat.max_completion_tokens or self.profile.reply_tokens
        generation = Generation(prompt or ["user"], reply_tokens)
        model = chat.model if chat.model in self.profile.models else self.profile.models[0]
        head = {"id": "chatcmpl-simulated", "created": int(time.time()), "model": model}
        async with contextlib.aclosing(self._engine.generate(generation)) as tokens:
            if chat.stream:
                return await self._stream(request, chat, head, generation, tokens)
            message = {"role": "assistant", "content": "".join([token async for token in tokens])}
        choice = {"finish_reason": "length", "index": 0, "message": message}
        reply = {"choices": [choice], **head, "object": "chat.completion", "usage": _usage(generation)}
        return web.Response(body=_encode(reply | self._timings(generation)), content_type="application/json")

    async def _stream(
        self, request: web.Request, chat: _Chat, head: Json, generation: Generation, tokens: AsyncIterator[str]
    ) -> web.StreamResponse:
        def event(delta: Json | None, finish_reason: str | None = None, **more: Any) -> bytes:
            choices = [] if delta is None else [{"finish_reason": finish_reason, "index": 0, "delta": delta}]
            return b"data: %b\n\n" % _encode({"choices": choices, **head, "object": "chat.completion.chunk", **more})

        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        opening = event({"role": "assistant", "content": None})
        async for token in tokens:
            if opening:
                await response.prepare(request)
            await response.write(opening + event({"content": token}))
            opening = b""
        timings = self._timings(generation)
        if chat.stream_options.get("include_usage"):
            closing = event({}, "length") + event(None, usage=_usage(generation), **timings)
        else:
            closing = event({}, "length", **timings)
        await response.write_eof(closing + b"data: [DONE]\n\n")
        return response

    def _timings(self, generation: Generation) -> Json:
        timings = {
            "cache_n": generation.cached_tokens,
            "prompt_n": len(generation.prompt) - generation.cached_tokens,
            "prompt_ms": round(generation.prompt_ms, 3),
            "predicted_n": generation.reply_tokens,
            "predicted_ms": round(generation.decode_ms, 3),
        }
        return {} if self._cloud else {"timings": timings}


def _usage(generation: Generation) -> Json:
    return {
        "completion_tokens": generation.reply_tokens,
        "prompt_tokens": len(generation.prompt),
        "total_tokens": len(generation.prompt) + generation.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }


def _error(status: int, code: str, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "type": code, "code": code}}, status=status)
