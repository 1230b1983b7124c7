"""A tenant at ten times its limit, beside another, through three proxies: python -m benchmarks.rate_limits

Calls arrive at random, whatever becomes of earlier ones, and each goes to any proxy. The provider takes 0.2 s.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from math import ceil
from pathlib import Path

import uvloop

from tests.admission.cluster import Cluster, Provider

CALL_S = 0.2
# As the provider counts each call.
CALL_TOKENS = 15
FLOOD_PER_MINUTE = 3000
OTHER_PER_MINUTE = 1200
LIMITS = {
    "rpm": FLOOD_PER_MINUTE // 10,
    "tpm": FLOOD_PER_MINUTE // 10 * CALL_TOKENS,
}


async def offer(cluster, tenant, per_minute, seconds):
    """How long each call that was served took."""

    async def call(proxy):
        began = time.perf_counter()
        status = await cluster.chat(proxy, tenant, max_tokens=5)
        assert status in (200, 429)
        return time.perf_counter() - began if status == 200 else None

    chance, calls, began, at_s = random.Random(tenant), [], time.monotonic(), 0
    while (at_s := at_s + chance.expovariate(per_minute / 60)) < seconds:
        await asyncio.sleep(began + at_s - time.monotonic())
        calls.append(asyncio.create_task(call(chance.choice(cluster.proxies))))
    return [took_s for took_s in await asyncio.gather(*calls) if took_s]


def p95_ms(times_s):
    return statistics.quantiles(times_s, n=20)[-1] * 1000


async def added_ms(cluster, provider):
    """A tenant with ample limits and one with none take turns, a call at a time."""
    provider.call_s, took_s = 0, {"ample": [], "other": []}
    for _ in range(300):
        for tenant, times in took_s.items():
            began = time.perf_counter()
            assert await cluster.chat(cluster.proxies[0], tenant) == 200
            times.append(time.perf_counter() - began)
    return (statistics.median(took_s["ample"]) - statistics.median(took_s["other"])) * 1000


async def run(folder, options):
    limit, ample = LIMITS[options.limit], {"rpm": 10**6, "tpm": 10**9, "concurrency": 100}
    async with Provider(1000, CALL_S) as provider, Cluster(folder, None, provider) as cluster:
        for tenant, limits in (("flood", {options.limit: limit}), ("ample", ample)):
            async with cluster.http.patch(f"{cluster.api}/v1/tenants/{tenant}", json=limits) as reply:
                reply.raise_for_status()
        alone = await offer(cluster, "other", OTHER_PER_MINUTE, options.seconds / 4)
        served, beside = await asyncio.gather(
            offer(cluster, "flood", FLOOD_PER_MINUTE, options.seconds),
            offer(cluster, "other", OTHER_PER_MINUTE, options.seconds),
        )
        got = len(served) * (CALL_TOKENS if options.limit == "tpm" else 1)
        allowed = limit * ceil(options.seconds / 60)
        print(
            f"{options.limit} {limit}: got {got} of {allowed} in {options.seconds} s, {got / allowed:.1%} (target: ±5%)"
        )
        before, after = p95_ms(alone), p95_ms(beside)
        print(
            f"The other tenant's p95: {before:.1f} ms, then {after:.1f}, {after / before - 1:+.1%} (target: under 10%)"
        )
        print(f"A check of limits adds {await added_ms(cluster, provider):.2f} ms at the median")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--limit", choices=LIMITS, default="rpm")
    parser.add_argument("--seconds", type=int, default=180, help="how long the flood lasts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(run(Path(name), options))


if __name__ == "__main__":
    main()
