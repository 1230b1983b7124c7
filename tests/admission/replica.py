"""A model server in a process of its own, to kill or freeze: python -m tests.admission.replica PORT FOLDER

It writes a line to FOLDER/served for each call that it completes, and answers 500 while FOLDER/sick exists.
"""

import asyncio
import json
import sys
from pathlib import Path

from aiohttp import web

port, folder = int(sys.argv[1]), Path(sys.argv[2])


async def chat(request):
    asked = await request.json()
    if (folder / "sick").exists():
        return web.json_response({"error": {"message": "The engine is dead."}}, status=500)
    response = web.StreamResponse(
        headers={"content-type": "text/event-stream" if asked["stream"] else "application/json"}
    )
    # As vLLM does, it sends a stream's head before it begins on the call.
    if asked["stream"]:
        await response.prepare(request)
    await asyncio.sleep(0.03)
    usage = {"prompt_tokens": 10, "completion_tokens": asked["max_tokens"]}
    body = json.dumps({"choices": [{"text": "Done.", "finish_reason": "length"}], "usage": usage}).encode()
    if request.transport and not request.transport.is_closing():
        await response.prepare(request)
        with (folder / "served").open("a") as served:
            print(asked["max_tokens"], file=served)
        await response.write_eof(b"data: %b\n\ndata: [DONE]\n\n" % body if asked["stream"] else body)
    return response


async def models(request):
    return web.json_response({"data": [{"id": "sim", "owned_by": "vllm"}]})


app = web.Application()
app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", models)])
web.run_app(app, host="127.0.0.1", port=port, access_log=None, handler_cancellation=True)
