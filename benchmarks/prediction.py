"""Probe a server, let `size` predict workloads that the probe did not run, and then run them.

python -m benchmarks.prediction [--url URL] [--probe-s 24] [--run-s 30] [--slots 4] [--spread 0.3] [WORKLOAD ...]

A workload is AGENTS,PROMPT_TOKENS,REPLY_TOKENS,THINK_S and, if each agent's prompts begin alike, CACHED_TOKENS.
Pauses range half either way. Without --url it starts a real llama.cpp.
A server that is named must take each word for a token, and add none.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from typing import NamedTuple

import aiohttp

from fleetmeter_core.capacity.simulation import p95
from tests.support.processes import fleetmeter
from tests.support.services import llama_cpp

# llama.cpp's template adds these, and its cache holds most of them.
TEMPLATE_TOKENS, TEMPLATE_CACHED_TOKENS = 30, 24
# Not the probe's words. Each is one token.
WORDS = "the of and to in is that it for on with as at by from this be or an are not".split()  # noqa: SIM905


class Workload(NamedTuple):
    agents: int
    prompt_tokens: int
    output_tokens: int
    think_s: int
    cached_tokens: int = 0


async def timed_call(session, url, words, reply_tokens):
    began = time.monotonic()
    body = {"messages": [{"role": "user", "content": " ".join(words)}], "max_tokens": reply_tokens, "ignore_eos": True}
    async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as answer:
        await answer.read()
    return time.monotonic() - began, reply_tokens


async def run(url, workload, options):
    """The agents' total tok/s, and each call's seconds."""

    async def agent(session, number, until):
        luck, calls = random.Random(f"{number} {workload}"), []
        await asyncio.sleep(workload.think_s * number / workload.agents)
        # A call that is cut off at the end is not counted, and kept the others company until then.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(until - time.monotonic()):
                while True:
                    size, reply = (luck.uniform(1 - options.spread, 1 + options.spread) for _ in range(2))
                    words = beginnings[number][: round(workload.cached_tokens * size)]
                    fresh = round(workload.prompt_tokens * size) - len(words) - TEMPLATE_TOKENS * (not options.url)
                    words += luck.choices(WORDS, k=max(fresh, 1))
                    calls.append(await timed_call(session, url, words, round(workload.output_tokens * reply)))
                    await asyncio.sleep(workload.think_s * luck.uniform(0.5, 1.5))
        return calls

    longest = round(workload.cached_tokens * (1 + options.spread))
    beginnings = [random.Random(number).choices(WORDS, k=longest) for number in range(workload.agents)]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for words in filter(None, beginnings):
            await timed_call(session, url, words, 1)
        until = time.monotonic() + options.run_s
        by_agent = await asyncio.gather(*(agent(session, number, until) for number in range(workload.agents)))
    # An agent's first call meets a server that is still filling.
    by_agent = [calls[1:] for calls in by_agent]
    tps = sum(sum(tokens for _, tokens in calls) / sum(s + workload.think_s for s, _ in calls) for calls in by_agent)
    return tps, [seconds for calls in by_agent for seconds, _ in calls]


async def control_tps(url):
    """One short call's speed, which shows whether the machine itself changed pace."""
    async with aiohttp.ClientSession() as session:
        seconds, tokens = await timed_call(session, url, WORDS[:1], 40)
    return f"{tokens / seconds:.1f}"


def predict(folder, workload, options):
    question = workload._asdict() | {"spread": options.spread, "retry_rate": 0, "nodes": 1, "slots": options.slots}
    question["cached_tokens"] += TEMPLATE_CACHED_TOKENS * (not options.url)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in question.items()]
    [row] = json.loads(fleetmeter("size", *flags, "--format", "json", cwd=folder).stdout)
    return row


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--url")
    parser.add_argument("--probe-s", type=int, default=24)
    parser.add_argument("--run-s", type=int, default=30)
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--spread", type=float, default=0.3)
    parser.add_argument("workloads", nargs="*", default=["3,150,20,0"])
    options = parser.parse_args()
    server = contextlib.nullcontext(options.url) if options.url else llama_cpp()
    with server as url, tempfile.TemporaryDirectory() as folder:
        print(fleetmeter("probe", url, "--seconds", options.probe_s, cwd=folder, timeout_s=options.probe_s + 60).stdout)
        controls = [asyncio.run(control_tps(url))]
        for text in options.workloads:
            workload = Workload(*map(int, text.split(",")))
            row = predict(folder, workload, options)
            tps, latencies_s = asyncio.run(run(url, workload, options))
            print(f"{workload}: {len(latencies_s)} calls. The GPU was to work {row['gpu_utilization']:.0%} of the time")
            for name, predicted, ran in (
                ("tok/s", row["output_tps"], tps),
                ("p50 seconds", row["latency_p50_ms"] / 1000, statistics.median(latencies_s)),
                ("p95 seconds", row["latency_p95_ms"] / 1000, p95(latencies_s)),
            ):
                print(f"  {name:12} predicted {predicted:7.2f}, ran {ran:7.2f} ({predicted / ran - 1:+.1%})")
            controls.append(asyncio.run(control_tps(url)))
        print("The same call alone, after the probe and after each run, in tok/s:", *controls)


if __name__ == "__main__":
    main()
