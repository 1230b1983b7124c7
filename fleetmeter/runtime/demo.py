"""The demo: simulated model servers and clients around the real proxy, worker and API."""

import asyncio
import contextlib
import json
import os
import shlex
import socket
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import aiohttp
import click

from fleetmeter.cli.books import LocalBooks
from fleetmeter.cli.usage_text import usage_text
from fleetmeter.config import read_settings
from fleetmeter.runtime.signals import stop_on_signals
from fleetmeter.runtime.supervisor import Services, supervised
from fleetmeter_control.operations.months import close_month
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.admission import Budget
from fleetmeter_core.settings import Settings
from fleetmeter_producers.simulated import SimulatedServer, agents
from fleetmeter_producers.simulated.fleet import GATEWAY, SERVERS, SHORT_OF_MONEY, DemoServer
from fleetmeter_producers.simulated.history import history, late_call, start_of_history
from fleetmeter_streams.step import Sender
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.reports.usage import usage

BANNER = "Simulated data: this fleet and its prices are made up."

_STORING_TIMEOUT_S = 60
_NEARLY_SPENT = Decimal("0.86")


def run_demo(*, then_exit: bool, proxy_port: int, api_port: int) -> None:
    with stop_on_signals() as stop, tempfile.TemporaryDirectory(prefix="fleetmeter-demo-") as folder:
        click.secho(BANNER, bold=True)
        asyncio.run(_run(Path(folder), (proxy_port, api_port), stop, then_exit=then_exit))


async def _run(folder: Path, ports: tuple[int, int], stop: threading.Event, *, then_exit: bool) -> None:
    async with contextlib.AsyncExitStack() as stack:
        urls = [(await stack.enter_async_context(SimulatedServer(server.profile))).url for server in SERVERS]
        config = folder / "fleetmeter.toml"
        config.write_text(_config_text(folder / "data", urls, *_free_ports(ports)), encoding="utf-8")
        settings = read_settings(config)
        ledger = _seed(settings)
        if stop.is_set():
            return
        addresses = await stack.enter_async_context(_fleetmeter_running(settings, config))
        session = await stack.enter_async_context(aiohttp.ClientSession(addresses.proxy))
        await _make_live_calls(session, ledger)
        click.echo(f"\nUsage since the start of last month:\n\n{usage_text(LocalBooks(settings), TimeRange())}")
        if then_exit:
            return
        click.echo(
            f"\nDashboard  {addresses.api}\nProxy      {addresses.proxy}/v1\n"
            f"Try        fleetmeter diagnose --data {shlex.quote(settings.data)}\n"
            "The fleet keeps calling. Ctrl-C stops it, and deletes its data."
        )
        stack.callback(asyncio.create_task(agents.keep_calling(session)).cancel)
        await asyncio.to_thread(stop.wait)


def _seed(settings: Settings) -> Ledger:
    now, sender = datetime.now(UTC), Sender.named("demo")
    with LedgerWriter(settings, "demo") as writer:
        writer.store_records(history(now), sender)
        close_month(writer, month=f"{start_of_history(now):%Y-%m}", force=True)
        writer.store_records([late_call(now)], sender)
        with Reader(Database(writer.ledger)) as reader:
            _, total = usage(reader, Selection(filters=Filters.of({"tenant": [SHORT_OF_MONEY]})), ())
        writer.store_changes([Budget(tenant=SHORT_OF_MONEY, limit=round(total["cost"][0].as_py() / _NEARLY_SPENT, 0))])
    click.echo(f"Stored its history: {_count_calls(writer.ledger):,} calls.")
    return writer.ledger


@contextlib.asynccontextmanager
async def _fleetmeter_running(settings: Settings, config: Path) -> AsyncIterator[Services]:
    """Started and stopped in a thread, since the proxy talks to this loop's servers meanwhile."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FLEETMETER_")}
    stack = contextlib.ExitStack()
    try:
        processes = supervised(settings, config=str(config), environment=environment)
        yield await asyncio.to_thread(stack.enter_context, processes)
    finally:
        await asyncio.to_thread(stack.close)


async def _make_live_calls(session: aiohttp.ClientSession, ledger: Ledger) -> None:
    before = _count_calls(ledger)
    made = await agents.call_once(session)
    try:
        async with asyncio.timeout(_STORING_TIMEOUT_S):
            while _count_calls(ledger) < before + made:
                await asyncio.sleep(0.1)
    except TimeoutError:
        raise FleetmeterError(f"The worker did not store the demo's calls in {_STORING_TIMEOUT_S} s.") from None
    click.echo(f"Sent {made} live calls through the proxy, the spool and the worker.")


def _count_calls(ledger: Ledger) -> int:
    return sum(file.rows for file in ledger.snapshot().files("call"))


def _free_ports(wanted: tuple[int, ...]) -> Iterator[int]:
    # All are held until the last is chosen, so that no two are the same.
    with contextlib.ExitStack() as held:
        for port in wanted:
            try:
                listener = socket.create_server(("127.0.0.1", port))
            except OSError:
                listener = socket.create_server(("127.0.0.1", 0))
            yield held.enter_context(listener).getsockname()[1]


def _config_text(data: Path, urls: list[str], proxy_port: int, api_port: int) -> str:
    tables = [
        _table("", data=str(data), node=GATEWAY),
        _table("[proxy]", port=proxy_port, shutdown_grace_s=0),
        _table("[api]", port=api_port, banner=BANNER),
        *map(_upstream_table, SERVERS, urls, strict=False),
    ]
    return "\n".join(tables)


def _upstream_table(server: DemoServer, url: str) -> str:
    return _table(
        "[[upstream]]",
        name=server.name,
        url=url,
        locality=server.locality,
        node=server.node,
        provider=server.provider,
        credential=server.credential,
        slots=server.profile.slots if server.is_local else None,
        hardware=server.hardware,
        quantization=server.quantization,
    )


def _table(head: str, **values: str | int | None) -> str:
    # JSON's strings and integers are TOML's too.
    lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items() if value is not None)
    return "\n".join([head, *lines, ""])
