"""What 256 streams get from a batching server, directly and through a proxy with no settings.

python -m benchmarks.batching
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time

import aiohttp
import uvloop

from tests.support.proxies import LAST_EVENTS, STREAM, WORD, proxy_process, stream_reply, vllm

STREAMS, REPLY_TOKENS = 256, 64


async def tokens_per_second(http, url, calls_each):
    async def client():
        for _ in range(calls_each):
            async with http.post(f"{url}/v1/chat/completions", json=STREAM) as reply:
                assert (await reply.read()).count(b"word") == REPLY_TOKENS

    began = time.monotonic()
    await asyncio.gather(*(client() for _ in range(STREAMS)))
    return STREAMS * calls_each * REPLY_TOKENS / (time.monotonic() - began)


async def measure(folder, options):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
    async with vllm() as server, session as http:
        # Perfect batching: a token takes as long however many calls run.
        token = (1 / options.tps, b"data: %b\n\n" % json.dumps(WORD).encode())
        server.reply = stream_reply(*token * REPLY_TOKENS, *LAST_EVENTS)
        with proxy_process("--upstream", server.url, cwd=folder) as proxy:
            await asyncio.to_thread(proxy.wait_for_output, "The proxy is at")
            rounds = [[await tokens_per_second(http, each.url, 2) for each in (server, proxy)] for _ in range(3)]
    direct, through = map(statistics.median, zip(*rounds, strict=True))
    print(f"{direct:,.0f} tokens a second directly, and {through:,.0f} through the proxy")
    print(f"{'met   ' if through >= 0.95 * direct else 'MISSED'} {through / direct:.3f} of direct, at least 0.95")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tps", type=float, default=40, help="tokens a second of each stream")
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(folder, parser.parse_args()))
