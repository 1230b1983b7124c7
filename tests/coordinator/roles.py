"""Roles as processes of their own, so that a test can kill or freeze them, or give them a wrong clock."""

import asyncio
import json
import sys
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from tests.support.books import price
from tests.support.processes import DEADLINE_S, Daemon, free_port

# The mock's reply has five tokens, so a call with max_tokens=5 reserves 1 and costs 1.
PRICE = price(provider="cloud", model="sim", per_million_output="200000")

_WITH_WRONG_CLOCK = """
import pathlib, time
true_time, offset = time.time, pathlib.Path("clock-offset")
time.time = lambda: true_time() + float(offset.read_text())
from fleetmeter.cli import main
main(prog_name="fleetmeter")
"""


class Role(Daemon):
    def __init__(self, command, home, settings="", *options, port=None, clock_offset_s=None, env=None):
        self.home, self.port = Path(home), port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.home.mkdir(exist_ok=True)
        (config := self.home / f"{self.port}.toml").write_text(f'data = "."\nnode = "{self.home.name}"\n{settings}')
        if clock_offset_s is not None:
            self.set_clock(clock_offset_s)
        program = ("-m", "fleetmeter") if clock_offset_s is None else ("-c", _WITH_WRONG_CLOCK)
        ports = {"worker": (), "up": ("--proxy-port", self.port, "--api-port", free_port())}
        options = (*ports.get(command, ("--port", self.port)), "--config", config, *options)
        super().__init__(sys.executable, *program, command, *options, cwd=self.home, env=env)

    def set_clock(self, offset_s):
        (draft := self.home / "clock-offset.new").write_text(str(offset_s))
        draft.replace(self.home / "clock-offset")

    async def healthy(self):
        await asyncio.to_thread(self.wait_for_url, f"{self.url}/healthz")
        return self


def in_front_of(server, *apis):
    """A proxy's settings."""
    coordinator = f"[edge]\nurl = {json.dumps([api.url for api in apis])}\n" if apis else ""
    return f'{coordinator}[[upstream]]\nname = "cloud"\nurl = "{server.url}"\nlocality = "remote"\n'


async def rows(fleet, api, path):
    async with fleet.http.get(api.url + path, raise_for_status=True) as reply:
        return (await reply.json())["data"]


async def balance(fleet, api):
    [row] = await rows(fleet, api, "/v1/budgets")
    return Decimal(row["spent"]), Decimal(row["held"])


async def metrics(fleet, role):
    async with fleet.http.get(f"{role.url}/metrics", raise_for_status=True) as reply:
        samples = (line.rpartition(" ") for line in (await reply.text()).splitlines() if not line.startswith("#"))
        return {name: float(value) for name, _, value in samples}


async def becomes(read, expected):
    give_up_at = asyncio.get_running_loop().time() + DEADLINE_S
    while (found := await read()) != expected and asyncio.get_running_loop().time() < give_up_at:
        await asyncio.sleep(0.05)
    assert found == expected


def seconds_from_now(time):
    return (datetime.fromisoformat(time) - datetime.now(UTC)).total_seconds()
