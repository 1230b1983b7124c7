"""`fleetmeter up` in front of a real llama.cpp, on a new ledger and on an old one.

It measures the CPU of all its processes, at one call a second and idle, and how soon a call can be queried.
"""

import contextlib
import itertools
import random
import tempfile
import time
from pathlib import Path

import click
import duckdb
import httpx
import psutil

from benchmarks import aged
from benchmarks.traffic import TENANTS
from tests.support.processes import wait_until
from tests.support.services import MODEL, Broker, llama_cpp
from tests.support.sites import Site

# The checks for alerts slow down to their steady pace within this time.
WARM_UP_S = 45


@click.command()
@click.option("--days", multiple=True, default=[0, 1095], show_default=True, help="The ledger's age. Repeat it.")
@click.option("--busy-s", default=90, show_default=True, help="For how long a call comes each second.")
@click.option("--idle-s", default=0, show_default=True)
@click.option("--delays", default=5, show_default=True, help="How many calls to wait for.")
@click.option("--kafka", is_flag=True)
def main(days, busy_s, idle_s, delays, kafka):
    """The ledgers are measured at the same time, so that the machine's drift touches them alike."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=Path.home() / ".cache")))
        broker = stack.enter_context(Broker(folder / "broker")) if kafka else None
        upstream, runs = stack.enter_context(llama_cpp()), []
        for age in days:
            topic = broker and {"servers": broker.address, "topic": broker.new_topic_name()}
            site = Site(folder / str(age), kafka=topic)
            aged.age(site.data_dir, MODEL, age) if age else aged.begin(site.data_dir, MODEL)
            runs.append(Run(f"{age} days old", site, stack.enter_context(site.up(upstream)), stack))
        call_each_second(runs, WARM_UP_S)
        with cpu_shares(runs, "at a call a second"):
            call_each_second(runs, busy_s)
        for run in runs if delays else ():
            worst = [max(column) for column in zip(*(run.delays_s() for _ in range(delays)), strict=True)]
            click.echo(
                f"{run.name}: of {delays} calls, the slowest was in the ledger, which commands read, after "
                "{:.2f} s, in fleetmeter.duckdb after {:.2f} s and in /v1/usage after {:.2f} s".format(*worst)
            )
        if idle_s:
            time.sleep(5)
            with cpu_shares(runs, "idle"):
                time.sleep(idle_s)


class Run:
    def __init__(self, name, site, up, stack):
        self.name, self._site, self._up = name, site, up
        self._client, self._tenants = stack.enter_context(httpx.Client()), itertools.cycle(TENANTS)

    def call(self, tenant=None):
        body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        headers = {"X-Fleetmeter-Tenant": tenant or next(self._tenants)}
        self._client.post(f"{self._up.proxy_url}/v1/chat/completions", json=body, headers=headers).raise_for_status()

    def cpu_s(self):
        """By role."""
        supervisor = psutil.Process(self._up.pid)
        roles = {"up": supervisor} | {child.cmdline()[5]: child for child in supervisor.children()}
        return {role: cpu_s(process.pid) for role, process in roles.items()}

    def delays_s(self):
        """From the end of a reply. Calls came just before it, as they do at one a second."""
        tenant, since = f"probe-{random.getrandbits(32)}", "5m"

        def in_ledger():
            snapshot = self._site.ledger.snapshot()
            newest = snapshot.files("call")[-3:]
            return any(tenant in snapshot.store.read(file, ["tenant"])[0].to_pylist() for file in newest)

        def in_catalog():
            with duckdb.connect(self._site.data_dir / "fleetmeter.duckdb", read_only=True) as plain:
                # Counting the calls of three years would take longer than the delay that is measured.
                return plain.sql("SELECT version FROM snapshot").fetchall()[0][0] >= version

        def in_api():
            asked = {"tenant": tenant, "since": since}
            return self._client.get(f"{self._up.api_url}/v1/usage", params=asked).json()["data"]

        for pause_s in (1, 1, random.uniform(0, 2)):
            self.call()
            time.sleep(pause_s)
        self.call(tenant)
        ended_at_s, delays_s = time.monotonic(), []
        for check in (in_ledger, in_catalog, in_api):
            wait_until(check)
            version = self._site.ledger.snapshot().version
            delays_s.append(time.monotonic() - ended_at_s)
        return delays_s


def cpu_s(pid):
    """To the nanosecond, and with the threads that have ended. This is the id of a process's CPU clock on Linux."""
    return time.clock_gettime(~pid << 3 | 2)


def call_each_second(runs, seconds):
    began_at_s = time.monotonic()
    for second in range(1, seconds + 1):
        for run in runs:
            run.call()
        time.sleep(max(began_at_s + second - time.monotonic(), 0))


@contextlib.contextmanager
def cpu_shares(runs, load):
    began_at_s, before = time.monotonic(), [run.cpu_s() for run in runs]
    yield
    seconds = time.monotonic() - began_at_s
    for run, earlier in zip(runs, before, strict=True):
        shares = {role: (cpu_s - earlier[role]) / seconds for role, cpu_s in run.cpu_s().items()}
        parts = ", ".join(f"{role} {share:.2%}" for role, share in sorted(shares.items()))
        click.echo(f"{run.name}, {load} for {seconds:.0f} s: {sum(shares.values()):.2%} of a core ({parts})")


if __name__ == "__main__":
    main()
