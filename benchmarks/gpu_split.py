"""How much of a server's busy cost goes to the wrong tenant, by four ways to split it.

python -m benchmarks.gpu_split record MIX FOLDER     run a mix on a real llama.cpp behind the proxy
python -m benchmarks.gpu_split compare FOLDER...     each has events.ndjson, and the true seconds in tenants.json

A tenant's truth is its Shapley value of the server's CPU seconds, for which each subset of the tenants is run.
"""

import argparse
import asyncio
import json
import random
import resource
import tempfile
from collections import Counter
from itertools import combinations, pairwise, permutations
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.prediction import WORDS
from fleetmeter import connect
from tests.support.processes import fleetmeter
from tests.support.proxies import proxy_process, spooled
from tests.support.services import llama_cpp


class Tenant(NamedTuple):
    agents: int
    calls_each: int
    prompt_tokens: int
    reply_tokens: int
    streams: bool = True
    # Each of its prompts starts with these same tokens, which the server may have in its cache.
    shared_tokens: int = 0


MIXES = {
    "agents": {
        "coder": Tenant(1, 7, 60, 25, shared_tokens=500),
        "classifier": Tenant(1, 9, 220, 2, streams=False),
        "writer": Tenant(2, 2, 20, 90),
    },
    "crowded": {
        "summaries": Tenant(2, 3, 380, 20, streams=False),
        "chat": Tenant(3, 3, 50, 35),
        "completion": Tenant(1, 10, 90, 6),
    },
    "support": {
        "helpdesk": Tenant(2, 4, 40, 20, shared_tokens=200),
        "extractor": Tenant(1, 6, 450, 8, streams=False),
        "stories": Tenant(1, 3, 15, 70),
    },
    "batch": {
        "tagger": Tenant(2, 8, 130, 1, streams=False),
        "translator": Tenant(1, 4, 110, 45),
        "assistant": Tenant(2, 3, 25, 40, streams=False),
    },
}
# A cached token at a tenth of a prompt token's price, and an output token at four times it.
WEIGHTS = {"tokens": (1, 1, 1), "list price": (1, 0.1, 4)}


async def send_all(url, tenants):
    async def agent(session, name, tenant, number):
        luck, shared = random.Random(f"{name} {number}"), random.Random(name).choices(WORDS, k=tenant.shared_tokens)
        for _ in range(tenant.calls_each):
            prompt, reply = (
                round(size * luck.uniform(0.5, 1.5)) for size in (tenant.prompt_tokens, tenant.reply_tokens)
            )
            message = {"role": "user", "content": " ".join([*shared, *luck.choices(WORDS, k=prompt)])}
            body = {"messages": [message], "max_tokens": max(reply, 1), "ignore_eos": True, "stream": tenant.streams}
            headers = {"x-fleetmeter-tenant": name}
            async with session.post(f"{url}/v1/chat/completions", json=body, headers=headers) as answer:
                answer.raise_for_status()
                await answer.read()

    async with aiohttp.ClientSession() as session:
        agents = ((name, tenant, number) for name, tenant in tenants.items() for number in range(tenant.agents))
        await asyncio.gather(*(agent(session, *each) for each in agents))


def cpu_seconds(tenants, folder):
    """Of a new server, from its start to its end. Its calls go through a proxy that keeps its events in `folder`."""

    def children_s():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    with llama_cpp() as url:
        with proxy_process("--upstream", url, cwd=folder) as proxy:
            asyncio.run(send_all(proxy.url, tenants))
            proxy.stop()
        # A child counts once it has ended, so this has the proxy and not yet the server.
        before_s = children_s()
    return children_s() - before_s


def record(mix, folder):
    tenants, seconds = MIXES[mix], {}
    for names in (names for size in range(len(tenants) + 1) for names in combinations(tenants, size)):
        with tempfile.TemporaryDirectory() as scratch:
            seconds[frozenset(names)] = cpu_seconds({name: tenants[name] for name in names}, scratch)
            events = spooled(Path(scratch, "fleetmeter-data"))
        print(f"{seconds[frozenset(names)]:6.1f} CPU seconds for", " + ".join(names) or "none", flush=True)
    orders, truth = list(permutations(tenants)), Counter()
    for order in orders:
        for place, name in enumerate(order):
            truth[name] += (seconds[frozenset(order[: place + 1])] - seconds[frozenset(order[:place])]) / len(orders)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tenants.json").write_text(json.dumps(truth))
    (folder / "events.ndjson").write_text("".join(f"{json.dumps(event)}\n" for event in events))


def splits_of(events):
    with tempfile.TemporaryDirectory() as folder:
        fleetmeter("import", events.resolve(), cwd=folder)
        [(node, since)] = rows_of(folder, "SELECT any_value(node), min(sent_at)::DATE::TEXT FROM calls")
        fleetmeter("node", node, "--per-gpu-hour", "1", "--from", since, cwd=folder)
        ours = rows_of(folder, "SELECT tenant, sum(cost)::DOUBLE FROM gpu_cost WHERE tenant NOT NULL GROUP BY 1")
        tokens = "input_tokens - coalesce(cached_tokens, 0), coalesce(cached_tokens, 0), output_tokens"
        calls = rows_of(folder, f"SELECT tenant, epoch(sent_at), epoch(ended_at), {tokens} FROM calls")
    splits = {name: Counter() for name in ("equal time", *WEIGHTS)}
    for start, end in pairwise(sorted({at for call in calls for at in call[1:3]})):
        running = [tenant for tenant, sent, ended, *_ in calls if sent <= start < ended]
        for tenant in running:
            splits["equal time"][tenant] += (end - start) / len(running)
    for name, weights in WEIGHTS.items():
        for tenant, _, _, *counts in calls:
            splits[name][tenant] += sum(weight * count for weight, count in zip(weights, counts, strict=True))
    return len(calls), splits | {"Fleetmeter": dict(ours)}


def rows_of(folder, query):
    with connect(Path(folder, "fleetmeter-data")) as books:
        return books.sql(query).fetchall()


def misplaced(shares, truth):
    return sum(abs(shares[name] / sum(shares.values()) - truth[name] / sum(truth.values())) for name in truth) / 2


def compare(folders):
    means = Counter()
    for folder in folders:
        calls, splits = splits_of(folder / "events.ndjson")
        truth = json.loads((folder / "tenants.json").read_text())
        wrong = {name: misplaced(shares, truth) for name, shares in splits.items()}
        means.update({name: part / len(folders) for name, part in wrong.items()})
        print(f"{folder.name:24}{calls:5} calls", *(f"{name} {part:5.1%}" for name, part in wrong.items()), sep="   ")
    print(f"{'mean':35}", *(f"{name} {part:5.1%}" for name, part in means.items()), sep="   ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("mix", choices=MIXES)
    recording.add_argument("folder", type=Path)
    commands.add_parser("compare").add_argument("folders", type=Path, nargs="+")
    options = parser.parse_args()
    if options.command == "record":
        record(options.mix, options.folder)
    else:
        compare(options.folders)


if __name__ == "__main__":
    main()
