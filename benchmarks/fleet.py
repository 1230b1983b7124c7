"""What a large fleet costs its one coordinator, as CPU time of a real API, and its one line of commits."""

import asyncio
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import aiohttp
import click
import msgspec

from benchmarks.up import cpu_s
from fleetmeter_core.coordination import (
    HEARTBEAT_INTERVAL_S,
    HEARTBEAT_PATH,
    RESERVATION_PATH,
    Demand,
    Heartbeat,
    HeartbeatReply,
    NodeLoad,
    Peer,
    ReservationRequest,
    ServerStatus,
    TokenBound,
)
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.traffic import Call
from fleetmeter_transport.coordinator_files import access_file
from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.ledger import Change, Ledger
from tests.support.books import Books, call, price
from tests.support.processes import free_port, wait_until
from tests.support.sites import Site

ROUNDS = 5
BUDGETED_CALLS = 2_000
COMMITS = 20


@click.command()
@click.option("--nodes", default=1_000, show_default=True)
@click.option("--files", default=300_000, show_default=True, help="How many files of calls the ledger has.")
def main(nodes, files):
    with tempfile.TemporaryDirectory() as folder:
        site = Site(folder)
        Books(site.data_dir).store(price(per_million_output=1))
        site.run("budget", "set", "--tenant", "acme", "--limit", "1000000")
        with site.start("api", "--port", free_port()) as api:
            access = wait_until(access_file(site.data_dir).read)
            api.wait_for_url(f"{access.url}/healthz")
            asyncio.run(coordinate(api.pid, access, nodes))
    with tempfile.TemporaryDirectory() as folder:
        commit(Books(folder), files)


class _Reply(msgspec.Struct):
    edge: str
    peers_version: str
    interval_s: float = HEARTBEAT_INTERVAL_S


async def coordinate(pid, access, nodes):
    """Each node has a local model, and shares one cloud key with all the others."""
    names, replies = [f"gpu-{number:04}" for number in range(nodes)], {}

    def deployment(node):
        where = {"upstream": "llama", "node": node, "provider": "local", "model": "smol"}
        return Deployment(**where, formats=frozenset({"chat"}), queue_timeout_s=60, call_timeout_s=600)

    async def post(path, message):
        async with session.post(access.url + path, data=msgspec.json.encode(message)) as reply:
            return await reply.read()

    async def beat(node, **fields):
        last = replies.get(node)
        heartbeat = Heartbeat(
            proxy=node,
            coordinator=last and last.edge,
            policy_version=version,
            peers_version=last.peers_version if last else "",
            introduction=None
            if last
            else Peer(id=node, url=f"http://{node}:1", token="t", deployments=[deployment(node)]),
            loads={node: NodeLoad(16, 8, 0)},
            servers=[ServerStatus(node=node, upstream="llama", kind="vllm", state="up", slots=16)],
            demands={"cloud": Demand(0, 0, 0)},
            **fields,
        )
        replies[node] = msgspec.json.decode(await post(HEARTBEAT_PATH, heartbeat), type=_Reply)

    async def budgeted_call(number):
        node, bound = names[number % nodes], TokenBound(input_tokens=10, output_tokens=10)
        where = {"id": str(number), "tenant": "acme"}
        await post(
            RESERVATION_PATH, ReservationRequest(**where, proxy=node, token_bound=bound, deployments=[deployment(node)])
        )
        made = Call(**where, node=node, provider="local", model="smol", ended_at=datetime.now(UTC), output_tokens=5)
        await beat(node, settled={str(number): made})

    async def cost_us(work):
        """Sixteen at a time, as a busy coordinator gets them."""
        work, before_s = list(work), cpu_s(pid)
        for first in range(0, len(work), 16):
            await asyncio.gather(*work[first : first + 16])
        return (cpu_s(pid) - before_s) / len(work) * 1e6

    headers = {"Authorization": f"Bearer {access.token}"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        first = await post(HEARTBEAT_PATH, Heartbeat(proxy="first", policy_version=""))
        version = msgspec.json.decode(first, type=HeartbeatReply).policy.version
        # Until each has the last list of peers.
        settled_at_s = time.monotonic() + 8 + nodes / 100
        while time.monotonic() < settled_at_s:
            await cost_us(map(beat, names))
        beat_us = await cost_us(map(beat, names * ROUNDS))
        share = beat_us / 1e6 * nodes / (interval_s := replies[names[0]].interval_s)
        click.echo(
            f"A heartbeat among {nodes:,} nodes: {beat_us:.0f} µs, {share:.0%} of a core at one each {interval_s} s"
        )
        call_us = await cost_us(map(budgeted_call, range(BUDGETED_CALLS)))
        click.echo(f"A call under a budget, reserved and then settled in a heartbeat of its own: {call_us:.0f} µs")


def commit(books, count):
    """The files are only listed, 10,000 for each day. Their summaries are left out, which a commit does not touch."""
    books.store(call(ended_at=datetime.now(UTC)))
    [file] = books.snapshot().files("call")
    days = ((number, 1 + number // 10_000) for number in range(count))
    past = [
        replace(
            file,
            day=file.day - timedelta(days=back),
            name=f"packed-{number:032x}-1.{file.schema_id}.parquet",
            rows=100_000,
            first_us=file.first_us - back * DAY_US,
            last_us=file.last_us - back * DAY_US,
        )
        for number, back in days
    ]
    books.ledger.commit(books.snapshot(), Change(past))
    books.store(call(ended_at=datetime.now(UTC)))
    began_s = time.process_time()
    for _ in range(COMMITS):
        books.store(call(ended_at=datetime.now(UTC)))
    click.echo(f"A small batch beside {count:,} files: {(time.process_time() - began_s) / COMMITS * 1000:.0f} ms")
    began_s = time.process_time()
    for _ in range(COMMITS):
        books.ledger.commit(books.snapshot(), Change([replace(file, name=f"batch-{time.time_ns()}.parquet")]))
    click.echo(f"Of that, the commit itself: {(time.process_time() - began_s) / COMMITS * 1000:.1f} ms")
    began_s = time.process_time()
    Ledger(books.settings)
    click.echo(f"Opening that ledger: {time.process_time() - began_s:.1f} s")


if __name__ == "__main__":
    main()
