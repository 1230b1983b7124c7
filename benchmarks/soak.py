"""Replays a Mooncake trace through `fleetmeter up`, with hang-ups and errors, and watches for anything that grows.

python -m benchmarks.soak conversation_trace.jsonl [--minutes 60]

The traces are in github.com/kvcache-ai/Mooncake, under FAST25-release/traces.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil
import uvloop

from tests.support.processes import Daemon, fleetmeter, fleetmeter_daemon, free_port

BLOCK_TOKENS = 512
# The first quarter of them is the warm-up, in which caches fill.
STRETCHES = 12
# One of these is asked each second, beside the query that is timed.
OTHER_ROUTES = ["/metrics", "/v1/calls", "/v1/speed?since=5m", "/v1/diagnosis", "/v1/retries", "/v1/gpu-cost"]
FAST = {"slots": 24, "prompt_tps": 1e6, "decode_tps": 4000, "slowdown": 0.05}
SERVERS = {
    "near": FAST | {"models": ["main"]},
    "far": FAST | {"models": ["main"]},
    "cloud": FAST | {"models": ["hosted"], "cloud_calls_max": 2},
    # Only the small call whose latency is watched goes here, so that it never waits for a slot.
    "probe": FAST | {"models": ["tiny"]},
}


def chat(model, prompt, tokens, *, stream):
    message = {"role": "user", "content": prompt}
    return json.dumps({"model": model, "stream": stream, "max_tokens": tokens, "messages": [message]})


async def replay_one(session, url, row, number, sent):
    chance = random.Random(number)
    words = (f"{block % 4096:x} " * BLOCK_TOKENS for block in row["hash_ids"])
    model = "hosted" if chance.random() < 0.2 else "main"
    body = chat(model, "".join(words), row["output_length"], stream=chance.random() < 0.8)
    fate = chance.choices(["whole", "hang-up", "broken JSON"], [92, 6, 2])[0]
    sent[fate] += 1
    headers = {"X-Fleetmeter-Tenant": f"tenant-{number % 7}", "X-Fleetmeter-Job": f"job-{row['hash_ids'][-1]}"}
    async with session.post(url, data=body[:-9] if fate == "broken JSON" else body, headers=headers) as reply:
        if fate == "hang-up":
            await reply.content.readany()
            reply.close()
        else:
            await reply.read()


async def watch(session, up, proxy_url, api_url, minutes, sent):
    processes = {"up": psutil.Process(up.pid)}
    for child in processes["up"].children():
        processes |= {role: child for role in ("proxy", "worker", "api") if role in child.cmdline()}
    print("| minutes |", *(f"{role}, MB |" for role in processes), "open files | small call, ms | /v1/usage, ms |")
    stretches, other_routes = [], itertools.cycle(OTHER_ROUTES)
    for group in range(1, STRETCHES + 1):
        samples = []
        end = time.monotonic() + minutes * 60 / STRETCHES
        while (began := time.monotonic()) < end:
            sent["small"] += 1
            async with session.post(
                proxy_url, data=chat("tiny", "hi", 1, stream=False), raise_for_status=True
            ) as reply:
                await reply.read()
            answered = time.monotonic()
            async with session.get(f"{api_url}/v1/usage", raise_for_status=True) as reply:
                await reply.read()
            milliseconds = (answered - began) * 1000, (time.monotonic() - answered) * 1000
            async with session.get(api_url + next(other_routes), raise_for_status=True) as reply:
                await reply.read()
            megabytes = (process.memory_info().rss / 2**20 for process in processes.values())
            samples.append((*megabytes, sum(process.num_fds() for process in processes.values()), *milliseconds))
            await asyncio.sleep(1)
        stretches.append([statistics.median(column) for column in zip(*samples, strict=True)])
        print(f"| {minutes * group / STRETCHES:g} |", *(f"{median:.1f} |" for median in stretches[-1]), flush=True)
    by_role = {role: [stretch[place] for stretch in stretches] for place, role in enumerate(processes)}
    by_role["all together"] = [sum(stretch[: len(processes)]) for stretch in stretches]
    rises = (f"{role} {max(mb[STRETCHES // 4 :]) / mb[STRETCHES // 4] - 1:.1%}" for role, mb in by_role.items())
    print(f"Past the first {minutes / 4:g} minutes, memory rose by at most:", ", ".join(rises))


async def soak(up, proxy_url, api_url, rows, minutes):
    sent = Counter()
    seconds_per_trace_ms = minutes * 60 / rows[-1]["timestamp"]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session, asyncio.TaskGroup() as tasks:
        tasks.create_task(watch(session, up, proxy_url, api_url, minutes, sent))
        began = time.monotonic()
        for number, row in enumerate(rows):
            await asyncio.sleep(began + row["timestamp"] * seconds_per_trace_ms - time.monotonic())
            tasks.create_task(replay_one(session, proxy_url, row, number, sent))
    return sent


def start_servers(stack, folder):
    tables = []
    for name, profile in SERVERS.items():
        port = free_port()
        server = Daemon(sys.executable, "-m", "fleetmeter_producers.simulated", json.dumps(profile), port)
        stack.enter_context(server).wait_for_port(port)
        place = 'locality = "remote"' if name == "cloud" else f'node = "{name}"\nslots = {profile["slots"]}'
        tables.append(f'[[upstream]]\nname = "{name}"\nurl = "http://127.0.0.1:{port}"\n{place}\n')
    Path(folder, "fleetmeter.toml").write_text("".join(tables))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--rows", type=int, help="replay only so many")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.trace.read_text().splitlines()[: options.rows]]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        start_servers(stack, folder)
        fleetmeter("provider", "model", "local", "main", "--per-second", "0.0004", cwd=folder)
        fleetmeter("node", "near", "--per-gpu-hour", "4.40", cwd=folder)
        proxy_port, api_port = free_port(), free_port()
        up = stack.enter_context(
            fleetmeter_daemon("up", "--proxy-port", proxy_port, "--api-port", api_port, cwd=folder)
        )
        up.wait_for_output("Ready.")
        urls = f"http://127.0.0.1:{proxy_port}/v1/chat/completions", f"http://127.0.0.1:{api_port}"
        sent = uvloop.run(soak(up, *urls, rows, options.minutes))
        up.stop()
        stored = json.loads(fleetmeter("usage", "--by", "outcome", "--format", "json", cwd=folder).stdout)
        print(f"Sent {sent.total():,}: {dict(sent)}\nStored:", {row["outcome"]: row["calls"] for row in stored})
        print(fleetmeter("verify", cwd=folder).stdout, up.output, sep="")
        assert sum(row["calls"] for row in stored) == sent.total()


if __name__ == "__main__":
    main()
