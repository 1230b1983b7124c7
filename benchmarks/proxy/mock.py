"""Canned replies in llama.cpp's shape: python -m benchmarks.proxy.mock PORT

It does no work for a prompt, so it takes little of the cores and caches that it shares with the contenders.
"""

import asyncio
import json
import sys
import time

import msgspec
import uvloop
from aiohttp import web

MODEL = "sim"
OUTPUT_TOKENS = 16
# Slow enough that no contender falls behind, which would let it read several chunks at once.
PACED_TPS = 25
# A stream with this `user` is slower still, so that one core can feed a thousand.
HELD, HELD_TPS = "held", 2

_HEAD = {"id": "chatcmpl-1S0LmgBTYyWvDKG2AAtPquxNpEYTKs4O", "created": 1798893788, "model": MODEL}
_REPLY = _HEAD | {
    "object": "chat.completion",
    "choices": [{"index": 0, "finish_reason": "length", "message": {"role": "assistant", "content": " word" * 16}}],
    "usage": {
        "prompt_tokens": 64,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": 64 + OUTPUT_TOKENS,
        "prompt_tokens_details": {"cached_tokens": 24},
    },
    "timings": {"cache_n": 24, "prompt_n": 40, "prompt_ms": 21.8, "predicted_n": OUTPUT_TOKENS, "predicted_ms": 360.2},
}
_CHUNK = _HEAD | {
    "object": "chat.completion.chunk",
    "choices": [{"index": 0, "finish_reason": None, "delta": {"content": " word"}}],
}
_BODY, _EVENT = json.dumps(_REPLY).encode(), f"data: {json.dumps(_CHUNK)}\n\n".encode()


class _Asked(msgspec.Struct):
    stream: bool = False
    user: str = ""


async def chat(request):
    asked = msgspec.json.decode(await request.read(), type=_Asked)
    if not asked.stream:
        return web.Response(body=_BODY, content_type="application/json")
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    due = time.monotonic()
    while request.transport and not request.transport.is_closing():
        await response.write(_EVENT)
        due += 1 / (HELD_TPS if asked.user == HELD else PACED_TPS)
        await asyncio.sleep(due - time.monotonic())
    return response


async def models(request):
    return web.json_response({"object": "list", "data": [{"id": MODEL, "object": "model"}]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", models)])
    web.run_app(
        app, host="127.0.0.1", port=int(sys.argv[1]), backlog=2048, access_log=None, loop=uvloop.new_event_loop()
    )
