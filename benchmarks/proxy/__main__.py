"""What a call costs through Fleetmeter, llama-swap, LiteLLM, the Portkey gateway and nginx: python -m benchmarks.proxy

Needs Linux, micromamba and npm. The contenders take turns in each round, and a figure is the median of the rounds.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.proxy.mock import HELD, HELD_TPS, MODEL, OUTPUT_TOKENS, PACED_TPS
from benchmarks.proxy.peers import PEERS, Contender, fleetmeter, llama_swap
from tests.support.processes import Daemon, free_port
from tests.support.proxies import eventually, spooled_calls

CLIENTS = 8
PACED_STREAMS = 32

SMALL = "CPU us, small call"
ALONE = "CPU us, small call, one at a time"
LARGE = "CPU us, 200 kB prompt"
CHUNK = f"CPU us, chunk of {PACED_STREAMS} streams"
ADDED = "ms added at the median"
START = "s to start"
MEMORY = "MB holding the streams"

# A figure of Fleetmeter's may be at most this many times the peer's or, without a peer, this much.
TARGETS = (
    (SMALL, "llama-swap", 0.67),
    (ALONE, "llama-swap", 0.67),
    (LARGE, "llama-swap", 0.5),
    (CHUNK, "llama-swap", 0.9),
    (SMALL, "LiteLLM", 1 / 30),
    (ALONE, "LiteLLM", 1 / 30),
    (LARGE, "LiteLLM", 1 / 30),
    (SMALL, "Portkey", 1 / 3),
    (ALONE, "Portkey", 1 / 3),
    (CHUNK, "LiteLLM", 1 / 8),
    (CHUNK, "nginx", 2.5),
    (ADDED, None, 1),
    (START, None, 1),
    (MEMORY, None, 150),
)

_numbers = itertools.count()


def conversation(size):
    """An agent's history, of about `size` bytes, with the quotes and line breaks of source code."""
    words = random.Random(size).choices(
        ["def", "return", '"name"', "value,", "the", "fleet\n", "of", "données"], k=size // 7
    )
    turns = [" ".join(words[start : start + 600]) for start in range(0, len(words), 600)]
    return json.dumps([{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)])[:-1]


def body(history, **fields):
    """No two prompts are the same."""
    last = json.dumps({"role": "user", "content": f"Question {next(_numbers)}"})
    return f'{json.dumps({"model": MODEL, **fields})[:-1]}, "messages": {history}, {last}]}}'.encode()


def post(session, contender, data):
    contender.calls += 1
    headers = {"content-type": "application/json", "authorization": "Bearer none", **contender.headers}
    return session.post(f"{contender.url}/v1/chat/completions", data=data, headers=headers, raise_for_status=True)


async def calls(session, contender, history, *, clients, seconds):
    """Return the CPU microseconds for a call, and the median latency in milliseconds."""
    latencies = []

    async def client():
        while time.monotonic() < until:
            data, began = body(history, max_tokens=OUTPUT_TOKENS), time.perf_counter()
            async with post(session, contender, data) as reply:
                answer = await reply.read()
            latencies.append(time.perf_counter() - began)
            assert json.loads(answer)["usage"]["completion_tokens"] == OUTPUT_TOKENS

    until, cpu_before = time.monotonic() + seconds, contender.cpu_s()
    await asyncio.gather(*(client() for _ in range(clients)))
    return (contender.cpu_s() - cpu_before) / len(latencies) * 1e6, statistics.median(latencies) * 1000


@contextlib.asynccontextmanager
async def streams(session, contender, count, tps, **fields):
    """Hold streams open, evenly out of step, and give the number of chunks that each has had."""
    chunks, history = [0] * count, conversation(200)

    async def stream(number):
        await asyncio.sleep(number / count / tps)
        async with post(session, contender, body(history, stream=True, **fields)) as reply:
            async for data in reply.content.iter_any():
                chunks[number] += data.count(b"\n\n")

    tasks = [asyncio.create_task(stream(number)) for number in range(count)]
    try:
        await eventually(lambda: min(chunks) > 3 or any(task.done() for task in tasks))
        yield chunks
        for task in tasks:
            assert not task.done(), f"A stream of {contender.name} ended early: {task.exception()!r}"
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def chunk_cpu_us(session, contender, seconds):
    async with streams(session, contender, PACED_STREAMS, PACED_TPS) as chunks:
        chunks_before, cpu_before = sum(chunks), contender.cpu_s()
        await asyncio.sleep(seconds)
        cpu_us = (contender.cpu_s() - cpu_before) / (sum(chunks) - chunks_before) * 1e6
    # What it does about the hang-ups is not part of the next measurement.
    await asyncio.sleep(seconds / 4)
    return cpu_us


@contextlib.contextmanager
def mock():
    port = free_port()
    with Daemon(sys.executable, "-m", "benchmarks.proxy.mock", port) as daemon:
        daemon.wait_for_port(port)
        yield Contender("mock", f"http://127.0.0.1:{port}", daemon.pid)


async def measure_rounds(session, direct, contenders, options, figures):
    small, large, seconds = conversation(200), conversation(200_000), options.seconds
    for contender in contenders:
        # Node needs this long to compile its hot paths.
        await calls(session, contender, small, clients=CLIENTS, seconds=2 * seconds)
    for _, contender in itertools.product(range(options.rounds), contenders):
        of = figures[contender.name]
        of[SMALL].append((await calls(session, contender, small, clients=CLIENTS, seconds=seconds))[0])
        of[LARGE].append((await calls(session, contender, large, clients=CLIENTS, seconds=seconds))[0])
        cpu_us, through_ms = await calls(session, contender, small, clients=1, seconds=seconds)
        of[ALONE].append(cpu_us)
        of[ADDED].append(through_ms - (await calls(session, direct, small, clients=1, seconds=seconds / 4))[1])
        # Portkey cannot stream on a current Node, whose replies' headers it tries to change.
        if contender.name != "Portkey":
            of[CHUNK].append(await chunk_cpu_us(session, contender, seconds))


async def measure(folder, options):
    figures = defaultdict(lambda: defaultdict(list))
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        direct = stack.enter_context(mock())
        starters = [fleetmeter, *(PEERS[name] for name in options.peers)]
        if options.llama_swap:
            starters.insert(1, partial(llama_swap, program=options.llama_swap.resolve()))
        contenders = [stack.enter_context(start(folder, direct.url)) for start in starters]
        await measure_rounds(session, direct, contenders, options, figures)
        ours = contenders[0]
        async with streams(session, ours, options.streams, HELD_TPS, user=HELD):
            figures[ours.name][MEMORY].append(ours.memory_mb())
        for contender in contenders:
            figures[contender.name][START].append(contender.start_s)
        await check_metered(folder / "fleetmeter-data", ours.calls)
    return {name: {row: statistics.median(values) for row, values in of.items()} for name, of in figures.items()}


async def check_metered(data, calls_made):
    await asyncio.sleep(1)
    rows = spooled_calls(data)
    assert len(rows) == calls_made, f"{calls_made} calls left {len(rows)} rows"
    assert all(row["input_tokens"] and row["output_tokens"] for row in rows)
    print(f"Fleetmeter recorded each of its {calls_made} calls.\n")


def report(figures):
    print(f"{'':36}" + "".join(f"{name:>12}" for name in figures))
    for row in (SMALL, ALONE, LARGE, CHUNK, ADDED, START, MEMORY):
        print(f"{row:36}" + "".join(f"{of[row]:12,.2f}" if row in of else f"{'':12}" for of in figures.values()))
    print()
    for row, peer, limit in TARGETS:
        if peer is None or peer in figures:
            value = figures["Fleetmeter"][row] / (figures[peer][row] if peer else 1)
            unit = f" of {peer}'s" if peer else ""
            print(f"{'met   ' if value <= limit else 'MISSED'} {row}: {value:.3f}{unit}, at most {limit:.3g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the length of each measurement")
    parser.add_argument("--streams", type=int, default=1000, help="how many streams to hold for the memory figure")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="which of these take part")
    parser.add_argument("--llama-swap", type=Path, metavar="PROGRAM", help="a llama-swap, which then takes part too")
    options = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with tempfile.TemporaryDirectory() as folder:
        report(uvloop.run(measure(Path(folder), options)))


if __name__ == "__main__":
    main()
