"""How long calls under a budget wait when the coordinator is stopped, killed or frozen, with a standby beside it."""

import asyncio
import contextlib
import itertools
import os
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import click

from tests.coordinator.roles import PRICE, Role, in_front_of
from tests.support.fleets import Fleet, budget
from tests.support.proxies import ScriptedServer, eventually
from tests.support.services import seaweedfs


@click.command()
@click.option("--s3", is_flag=True, help="Keep the ledger in SeaweedFS, and give each API a data folder of its own.")
def main(s3):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ledger = {}
        if s3:
            store = stack.enter_context(seaweedfs(folder))
            os.environ.update(store.environment)
            ledger = {"url": store.new_url()}
        asyncio.run(measure(Path(folder), ledger))


async def measure(folder, ledger):
    async def start_api(home, port=None):
        settings = f'[ledger]\nurl = "{ledger["url"]}"' if ledger else ""
        return await fleet.enter_context(Role("api", home, settings, port=port)).healthy()

    async def client():
        while True:
            statuses[(await fleet.chat(proxy, max_tokens=5)).status] += 1
            answered_at.append(time.monotonic())

    async def calls_more(count):
        total = statuses.total() + count
        await eventually(lambda: statuses.total() >= total)

    async with ScriptedServer() as server, Fleet(folder, ledger=ledger) as fleet:
        await fleet.decide(PRICE, budget("1000000"))
        apis = [await start_api(folder / (name if ledger else "api")) for name in "ab"]
        proxy = await fleet.enter_context(Role("proxy", folder / "gpu", in_front_of(server, *apis))).healthy()
        statuses, answered_at = Counter(), []
        calling = asyncio.create_task(client())
        await calls_more(500)
        click.echo(f"One call at a time takes {statistics.median(gaps_s(answered_at)) * 1000:.1f} ms (median).")
        for fault in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
            coordinator, standby = apis
            del answered_at[:-1]
            coordinator.send(fault)
            # A stop is noticed within half a second, and calls are served until then.
            await asyncio.sleep(1)
            await calls_more(10)
            click.echo(f"{fault.name}: the longest call took {max(gaps_s(answered_at)):.2f} s.")
            coordinator.kill()
            apis = [standby, await start_api(coordinator.home, coordinator.port)]
        calling.cancel()
        click.echo(f"Statuses: {dict(statuses)}")


def gaps_s(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


if __name__ == "__main__":
    main()
