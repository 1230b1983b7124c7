"""Probe a real llama.cpp, let `size` predict a workload that the probe did not run, and then run it.

python -m benchmarks.prediction [--probe-s 24] [--run-s 30] [AGENTS,PROMPT_TOKENS,REPLY_TOKENS,THINK_S ...]

The targets are throughput within 15% and p95 latency within 25%. Sizes range 30% either way.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time

import aiohttp

from fleetmeter_core.capacity.simulation import p95
from tests.support.processes import fleetmeter
from tests.support.services import llama_cpp

SPREAD = 0.3
# The server's template adds these, and its cache holds most of them.
TEMPLATE_TOKENS, CACHED_TOKENS = 30, 24
# Not the probe's words. Each is one token.
WORDS = "the of and to in is that it for on with as at by from this be or an are not".split()  # noqa: SIM905


async def timed_call(session, url, prompt_tokens, reply_tokens, luck):
    prompt, reply = (round(tokens * luck.uniform(1 - SPREAD, 1 + SPREAD)) for tokens in (prompt_tokens, reply_tokens))
    message = {"role": "user", "content": " ".join(luck.choices(WORDS, k=max(prompt - TEMPLATE_TOKENS, 1)))}
    began = time.monotonic()
    body = {"messages": [message], "max_tokens": reply, "ignore_eos": True}
    async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as answer:
        usage = (await answer.json())["usage"]
    return time.monotonic() - began, usage["completion_tokens"]


async def run(url, agents, prompt_tokens, reply_tokens, think_s, seconds):
    """The agents' total tok/s, their p95 latency and their number of calls."""
    until = time.monotonic() + seconds

    async def agent(session, number):
        luck, calls = random.Random(f"{number} {prompt_tokens}"), []
        await asyncio.sleep(think_s * number / agents)
        # A call that is cut off at the end is not counted, and kept the others company until then.
        try:
            async with asyncio.timeout(until - time.monotonic()):
                while True:
                    calls.append(await timed_call(session, url, prompt_tokens, reply_tokens, luck))
                    await asyncio.sleep(think_s)
        except TimeoutError:
            return calls

    async with aiohttp.ClientSession() as session:
        by_agent = await asyncio.gather(*(agent(session, number) for number in range(agents)))
    tps = sum(sum(tokens for _, tokens in calls) / sum(s + think_s for s, _ in calls) for calls in by_agent)
    latencies_s = [seconds for calls in by_agent for seconds, _ in calls]
    return tps, p95(latencies_s), len(latencies_s)


async def control_tps(url):
    """One short call's speed, which shows whether the machine itself changed pace."""
    async with aiohttp.ClientSession() as session:
        seconds, tokens = await timed_call(session, url, TEMPLATE_TOKENS, 40, random.Random(0))
    return f"{tokens / seconds:.1f}"


def predict(folder, agents, prompt_tokens, reply_tokens, think_s):
    workload = {"agents": agents, "prompt-tokens": prompt_tokens, "output-tokens": reply_tokens, "think-s": think_s}
    workload |= {"cached-tokens": CACHED_TOKENS, "spread": SPREAD, "retry-rate": 0, "nodes": 1, "slots": 4}
    flags = [f"--{name}={value}" for name, value in workload.items()]
    [row] = json.loads(fleetmeter("size", *flags, "--format", "json", cwd=folder).stdout)
    return row["output_tps"], row["latency_p95_ms"] / 1000


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--probe-s", type=int, default=24)
    parser.add_argument("--run-s", type=int, default=30)
    parser.add_argument("workloads", nargs="*", default=["3,150,20,0"])
    options = parser.parse_args()
    with llama_cpp() as url, tempfile.TemporaryDirectory() as folder:
        print(fleetmeter("probe", url, "--seconds", options.probe_s, cwd=folder, timeout_s=options.probe_s + 60).stdout)
        controls = [asyncio.run(control_tps(url))]
        for text in options.workloads:
            workload = [int(number) for number in text.split(",")]
            predicted_tps, predicted_s = predict(folder, *workload)
            tps, latency_s, calls = asyncio.run(run(url, *workload, options.run_s))
            print("{} agents, {} prompt and {} reply tokens, {} s between calls:".format(*workload), f"{calls} calls")
            for name, predicted, ran in (("tok/s", predicted_tps, tps), ("p95 seconds", predicted_s, latency_s)):
                print(f"  {name:12} predicted {predicted:6.2f}, ran {ran:6.2f} ({predicted / ran - 1:+.1%})")
            controls.append(asyncio.run(control_tps(url)))
        print("The same call alone, after the probe and after each run, in tok/s:", *controls)


if __name__ == "__main__":
    main()
