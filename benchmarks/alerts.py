"""Alerts: how soon each kind reaches a receiver, what the checks cost, and whether steady traffic raises any."""

import asyncio
import contextlib
import signal
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from unittest import mock

import click

from benchmarks import traffic
from fleetmeter_core.alerts.money_rules import BudgetUse
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.policy import SpendLimit
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports import alert_evidence
from fleetmeter_warehouse.reports.reader import Database, Reader
from tests.alerts.rig import Rig, play_steady_week
from tests.coordinator.roles import PRICE, Role
from tests.support.books import call
from tests.support.fleets import Fleet, budget
from tests.support.proxies import Reply, ScriptedServer, eventually
from tests.support.receivers import LoopbackReceiver

_OUT_OF_MONEY = b'{"error": {"type": "insufficient_quota", "code": "insufficient_quota", "message": "No credit."}}'


@click.group(help=__doc__)
def main():
    pass


@main.command()
def delays():
    """An API, a worker and two proxies as processes. Each cause is a real call, a change or a signal."""
    with tempfile.TemporaryDirectory() as folder, LoopbackReceiver() as receiver:
        asyncio.run(measure_delays(Path(folder), receiver))


async def measure_delays(folder, receiver):
    async def timed(kind, cause):
        began = time.time()
        await cause
        await eventually(lambda: f"started {kind}" in receiver.news)
        message = receiver.taken[receiver.news.index(f"started {kind}")]
        click.echo(f"{kind:16}{message.at - began:5.1f} s  {message.json['data']['text']}")

    async def calls(count, **fields):
        for _ in range(count):
            await fleet.chat(proxy, max_tokens=5, **fields)

    async def change(method, path, **fields):
        async with fleet.http.request(method, api.url + path, json=fields, raise_for_status=True):
            pass

    async def spend_in_two_steps():
        await timed("budget_low", calls(8, tenant="capped"))
        await timed("budget_spent", calls(2, tenant="capped"))

    async def freeze_worker():
        worker.send(signal.SIGSTOP)
        await calls(1, tenant="other")

    def upstream(name, server, locality="local"):
        return f'[[upstream]]\nname = "{name}"\nurl = "{server.url}"\nlocality = "{locality}"\n'

    async with Fleet(folder) as fleet, contextlib.AsyncExitStack() as doomed:
        cloud, empty, faulty = [
            await fleet.enter_async_context(ScriptedServer(models=models))
            for models in (("sim", "new"), ("dear",), ("faulty",))
        ]
        empty.reply, faulty.reply = Reply([_OUT_OF_MONEY], 429), Reply([b"{}"], 500)
        idle = await doomed.enter_async_context(ScriptedServer(models=("idle",)))
        past = [
            call(provider="cloud", model="sim", tenant=tenant, output_tokens=5, ended_at=datetime.now(UTC) - ago)
            for tenant in ("steady", "runaway")
            for ago in map(timedelta, range(1, 15))
        ]
        await fleet.decide(PRICE, budget(10, tenant="capped"), *past)
        home = folder / "api"
        api, worker = (fleet.enter_context(Role(command, home)) for command in ("api", "worker"))
        await api.healthy()
        servers = [("cloud", cloud, "remote"), ("empty", empty, "remote"), ("faulty", faulty), ("idle", idle)]
        proxy = fleet.enter_context(Role("proxy", home, "".join(upstream(*server) for server in servers)))
        spare = fleet.enter_context(
            Role("proxy", folder / "gpu-2", f'[edge]\nurl = "{api.url}"\n{upstream("a", cloud)}')
        )
        await asyncio.gather(proxy.healthy(), spare.healthy())
        await change("POST", "/v1/receivers", url=receiver.url)
        await asyncio.gather(timed("node_down", asyncio.to_thread(spare.kill)), timed("server_down", doomed.aclose()))
        await asyncio.gather(
            spend_in_two_steps(),
            timed("budget_forecast", change("PUT", "/v1/budgets", tenant="steady", limit="19")),
            timed("spend_spike", calls(6, tenant="runaway")),
            timed("unpriced_calls", calls(1, model="new")),
            timed("out_of_money", calls(1, model="dear")),
            timed("bad_verdict", calls(5, model="faulty")),
        )
        await timed("pipeline_stuck", freeze_worker())
        click.echo(f"In all: {', '.join(receiver.news)}")


@main.command()
@click.option("--calls", default=5_000_000, show_default=True, help="In 30 days.")
def cost(calls):
    """Each check of the ledger, with a monthly budget for each of its tenants."""
    settings, now = traffic.ledger_of(calls), traffic.START + timedelta(days=29.49)
    database = Database(Ledger(settings), memory_mb_max=settings.api.report_memory_mb_max)
    history, reset = alert_evidence.SpendHistory(), datetime(2027, 1, 1, tzinfo=UTC)
    uses = [BudgetUse(SpendLimit(tenant, None, "month", Decimal(9)), Decimal(1), reset) for tenant in traffic.TENANTS]
    checks = {
        "budget_forecast": lambda reader, now: history.forecasts(reader, uses, now),
        "spend_spike": history.spikes,
        "unpriced_calls": alert_evidence.unpriced,
        "bad_verdict": alert_evidence.Verdicts().judgements,
    }
    for kind, check in checks.items():
        times_ms = []
        for number in range(6):
            began = time.process_time()
            with Reader(database) as reader:
                check(reader, now + timedelta(seconds=10 * number))
            times_ms.append(1000 * (time.process_time() - began))
        click.echo(f"{kind:16} CPU: {times_ms[0]:5.0f} ms at first, then {statistics.median(times_ms[1:]):4.0f} ms")


@main.command()
@click.option("--minutes", default=60, show_default=True, help="Between two looks.")
@click.option("--unsound", is_flag=True, help="With the demo's node that is too small for its model.")
def week(minutes, unsound):
    """The demo's week on a simulated clock."""
    with tempfile.TemporaryDirectory() as folder, LoopbackReceiver() as receiver:
        rig = Rig(Path(folder))
        rig.add(receiver)
        with mock.patch.object(fleet_clock, "seconds", rig.seconds):
            asyncio.run(play_steady_week(rig, timedelta(minutes=minutes), without=() if unsound else ("l4-1",)))
        click.echo(f"{rig.books.value('SELECT count(*) FROM calls'):,} calls, {len(receiver.taken)} messages")
        for message in receiver.taken:
            click.echo(f"{message.json['timestamp']} {message.json['type']} {message.json['data']['text']}")


if __name__ == "__main__":
    main()
