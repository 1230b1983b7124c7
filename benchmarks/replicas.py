"""Prefix caches behind the proxy, and under round robin: python -m benchmarks.replicas TRACE

TRACE is one of Mooncake's, from https://github.com/kvcache-ai/Mooncake under FAST25-release/traces. It is replayed
faster than it happened against four simulated replicas, and times are scaled back. Round robin goes straight to the
replicas, so the proxy's own delay counts against it, and is scaled up like the rest.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import tempfile
import time
from collections import OrderedDict
from itertools import takewhile
from pathlib import Path

import aiohttp
import uvloop

from tests.support.proxies import LAST_EVENTS, WORD, ScriptedServer, proxy_process, stream_reply, vllm

REPLICAS = 4
BLOCK_TOKENS, BYTES_PER_TOKEN = 512, 4
PREFILL_TPS, DECODE_TPS = 20_000, 50


class Replica:
    """Prefills one prompt at a time, in order, and keeps the blocks that it used last."""

    def __init__(self, trace, options):
        self.calls = self.cached_tokens = 0
        self.server: ScriptedServer = vllm()
        self.server.reply = self._answer
        self._trace, self._speed, self._blocks_max = trace, options.speed, options.cache_tokens // BLOCK_TOKENS
        self._blocks, self._free_at = OrderedDict(), 0.0

    def _answer(self, received):
        row, now = self._trace[int(received.headers["x-row"])], time.monotonic()
        received.body = b""
        hits = len(list(takewhile(self._blocks.__contains__, row["hash_ids"])))
        cached = min(hits * BLOCK_TOKENS, row["input_length"])
        # A prompt's last blocks are evicted first, as in vLLM.
        for block in reversed(row["hash_ids"]):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._blocks_max:
            self._blocks.popitem(last=False)
        self.calls, self.cached_tokens = self.calls + 1, self.cached_tokens + cached
        self._free_at = max(self._free_at, now) + (row["input_length"] - cached) / PREFILL_TPS / self._speed
        return stream_reply(self._free_at - now, WORD, row["output_length"] / DECODE_TPS / self._speed, *LAST_EVENTS)


def body_of(row):
    text = b"".join(b"%07d " % block * (BLOCK_TOKENS * BYTES_PER_TOKEN // 8) for block in row["hash_ids"])
    prompt = text[: row["input_length"] * BYTES_PER_TOKEN]
    return b'{"model":"sim","stream":true,"messages":[{"role":"user","content":"%b"}]}' % prompt


async def replay(trace, options, *, through_proxy):
    async def call(number, row):
        url, data, sent_at = urls[number % len(urls)], body_of(row), time.monotonic()
        async with http.post(f"{url}/v1/chat/completions", data=data, headers={"x-row": str(number)}) as reply:
            await reply.content.readuntil(b"word")
            first_token_s = (time.monotonic() - sent_at) * options.speed
            await reply.read()
        return first_token_s

    replicas = [Replica(trace, options) for _ in range(REPLICAS)]
    async with contextlib.AsyncExitStack() as stack:
        urls = [(await stack.enter_async_context(replica.server)).url for replica in replicas]
        if through_proxy:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            proxy = stack.enter_context(proxy_process(*(f"--upstream={url}" for url in urls), cwd=folder))
            await asyncio.to_thread(proxy.wait_for_output, "The proxy is at")
            urls = [proxy.url]
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
        http, began, calls = await stack.enter_async_context(session), time.monotonic(), []
        for number, row in enumerate(trace):
            await asyncio.sleep(began + row["timestamp"] / 1000 / options.speed - time.monotonic())
            calls.append(asyncio.create_task(call(number, row)))
        percentiles = statistics.quantiles(await asyncio.gather(*calls), n=100)
    cached = sum(replica.cached_tokens for replica in replicas)
    print(
        f"{'Fleetmeter' if through_proxy else 'round robin':12} {cached:11,} cached tokens "
        f"({cached / sum(row['input_length'] for row in trace):.1%}), first token p50 {percentiles[49]:.2f} s and "
        f"p95 {percentiles[94]:.2f} s, calls {[replica.calls for replica in replicas]}"
    )
    return cached, percentiles[94]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--speed", type=float, default=45, help="how many times faster than it happened")
    parser.add_argument("--cache-tokens", type=int, default=3_000_000, help="of each replica")
    options = parser.parse_args()
    trace = [json.loads(line) for line in options.trace.read_text().splitlines()]
    plain, ours = (uvloop.run(replay(trace, options, through_proxy=each)) for each in (False, True))
    cached, p95 = ours[0] / plain[0], ours[1] / plain[1]
    print(f"{'met   ' if cached >= 1.5 else 'MISSED'} cached tokens: {cached:.2f} of round robin's, at least 1.5")
    print(f"{'met   ' if p95 <= 1 else 'MISSED'} p95 first token: {p95:.2f} of round robin's, at most 1")


if __name__ == "__main__":
    main()
