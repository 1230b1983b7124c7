"""Shared caps and budgets, with an API, a worker and three proxies on Kafka: python -m benchmarks.admission

caps     60 clients against a provider that allows 6 calls at once, with AIMD and without.
         The targets, over five minutes, are 80% of the calls that it allows, and a tenth of the 429s
budgets  200 calls at once against a small budget, and the time that a budget check adds to a call
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path

import uvloop

from tests.admission.cluster import Cluster, Provider, seconds_after_cut_of_starts_over_cap
from tests.support.books import ndjson, price
from tests.support.fleets import budget
from tests.support.services import Broker

WITHOUT_AIMD = "[aimd]\nstart = 1000\nfloor = 1000"
CALL_S = 0.2
CALLS_ALLOWED = 6


async def caps(folder, broker, options):
    results = {}
    for name, settings in (("with AIMD", ""), ("without", WITHOUT_AIMD)):
        async with (
            Provider(CALLS_ALLOWED, CALL_S) as provider,
            Cluster(folder / name, broker, provider, settings) as cluster,
        ):
            async with cluster.clients(60) as statuses:
                await asyncio.sleep(options.seconds)
            completed, refused = statuses[200], provider.refused
            results[name] = refused
            part = completed / (CALLS_ALLOWED * options.seconds / CALL_S)
            print(
                f"{name}: {completed} completed, {part:.1%} of those allowed, and {refused} 429s in {options.seconds} s"
            )
            if changes := await cluster.cap_changes():
                late = seconds_after_cut_of_starts_over_cap(provider.starts, changes)
                print("  caps:", ", ".join(f"{cap} at {at - changes[0][0]:.1f} s" for at, cap, _ in changes))
                print(f"  the last start at the cap came {max(late, default=0):.2f} s after a cut (target: under 5 s)")
    print(f"429s with AIMD: {results['with AIMD'] / results['without']:.1%} of those without (target: 10%)")


async def budgets(folder, broker, options):
    async with Provider(1000, 0) as provider, Cluster(folder / "budgets", broker, provider) as cluster:
        priced = price(provider="cloud", model="sim", per_million_output="10000")
        controls = ndjson(priced, budget("3.02", tenant="small"), budget("1000000", tenant="ample"))
        await cluster.http.post(f"{cluster.api}/v1/events", data=controls)
        while not await cluster.get("/v1/budgets"):
            await asyncio.sleep(0.1)
        await asyncio.sleep(2)
        await burst(cluster)
        print(f"A budget check adds {await added_ms(cluster, options.calls):.2f} ms at the median (target: under 2 ms)")
        reporting = asyncio.create_task(report_without_end(cluster))
        print(f"  and {await added_ms(cluster, options.calls // 4):.2f} ms while the API answers reports back to back")
        reporting.cancel()


async def burst(cluster):
    calls = (cluster.chat(cluster.proxies[number % 3], "small", max_tokens=20) for number in range(200))
    statuses = Counter(await asyncio.gather(*calls))
    while (usage := await cluster.get("/v1/usage?by=tenant&tenant=small")) == [] or usage[0]["calls"] < statuses[200]:
        await asyncio.sleep(0.2)
    [balance] = await cluster.get("/v1/budgets?tenant=small")
    spent, booked = (Decimal(amount).normalize() for amount in (balance["spent"], usage[0]["cost"]))
    print(
        f"200 calls of 0.05 at once, budget 3.02: {dict(statuses)}; "
        f"spent {spent} by the coordinator, {booked} by the ledger"
    )


async def added_ms(cluster, calls):
    """A tenant with a budget and one without take turns at one proxy, a call at a time."""
    took_s = {"ample": [], "unbudgeted": []}
    for _ in range(calls):
        for tenant, times in took_s.items():
            began = time.perf_counter()
            assert await cluster.chat(cluster.proxies[0], tenant, max_tokens=20) == 200
            times.append(time.perf_counter() - began)
    return (statistics.median(took_s["ample"]) - statistics.median(took_s["unbudgeted"])) * 1000


async def report_without_end(cluster):
    while True:
        async with cluster.http.get(f"{cluster.api}/v1/calls?limit=1000") as reply:
            await reply.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["caps", "budgets"])
    parser.add_argument("--seconds", type=int, default=300, help="the length of each run of caps")
    parser.add_argument("--calls", type=int, default=2000, help="the calls that time a budget check")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Broker(Path(name, "kafka")) as broker:
        for part in (caps, budgets):
            if options.only in (None, part.__name__):
                uvloop.run(part(Path(name), broker, options))


if __name__ == "__main__":
    main()
