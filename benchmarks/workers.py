"""The CPU of one worker and of three, on a Kafka topic that gets 240 calls a second from 20 nodes."""

import asyncio
import contextlib
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import click

from benchmarks.traffic import NODES
from benchmarks.up import cpu_s
from fleetmeter_core.records import Record
from fleetmeter_transport.kafka import Topic
from fleetmeter_transport.shipper import publish
from tests.support.books import call, ndjson, timing
from tests.support.processes import wait_until
from tests.support.services import Broker
from tests.support.sites import Site, kafka_section

# As a shipper sends them.
RECORDS_PER_S = 2
WARM_UP_S = 15


@click.command()
@click.option("--seconds", default=60, show_default=True)
@click.option("--calls-per-s", default=240, show_default=True)
def main(seconds, calls_per_s):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker, fleets = stack.enter_context(Broker(folder / "broker")), {}
        for count in (1, 3):
            site = Site(folder / str(count), kafka=kafka_section(broker))
            fleets[site] = [stack.enter_context(site.start("worker")) for _ in range(count)]
        for workers in fleets.values():
            for worker in workers:
                worker.wait_for_output("Worker reading")
        sent = asyncio.run(feed(fleets, WARM_UP_S, calls_per_s))
        before = {site: sum(cpu_s(worker.pid) for worker in workers) for site, workers in fleets.items()}
        sent += asyncio.run(feed(fleets, seconds, calls_per_s))
        for site, workers in fleets.items():
            share = (sum(cpu_s(worker.pid) for worker in workers) - before[site]) / seconds
            click.echo(f"{len(workers)} at {calls_per_s} calls a second: {share:.1%} of a core")
        wait_until(lambda: all(site.call_count() == sent for site in fleets), "every call")


async def feed(sites, seconds, calls_per_s):
    """Send the same calls to each site's topic, and return how many."""
    each, began_s = calls_per_s // len(NODES) // RECORDS_PER_S, time.monotonic()

    def lines(node):
        calls = [call(node=node, ended_at=datetime.now(UTC), input_tokens=900, output_tokens=70) for _ in range(each)]
        return ndjson(*calls, *(timing(one, decode_tps=50, source="server") for one in calls))

    async with contextlib.AsyncExitStack() as stack:
        topics = [await stack.enter_async_context(Topic(site.settings.kafka)) for site in sites]
        for turn in range(1, seconds * RECORDS_PER_S + 1):
            records = [Record(node, lines(node)) for node in NODES]
            await asyncio.gather(*(publish(topic, records) for topic in topics))
            await asyncio.sleep(began_s + turn / RECORDS_PER_S - time.monotonic())
    return seconds * RECORDS_PER_S * len(NODES) * each


if __name__ == "__main__":
    main()
