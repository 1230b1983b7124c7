"""What a year of closed months with 5,000 tenants costs a running fleet when a key is made."""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import click
import httpx
import psutil

from benchmarks.stopwatch import timed
from tests.support.books import Books, call, mint_key, price
from tests.support.processes import Daemon, free_port
from tests.support.sites import Site

SERVER = '{"models": ["smol"], "prompt_tps": 1e6, "decode_tps": 1e5}'
CHAT = {"model": "smol", "max_tokens": 1, "messages": [{"role": "user", "content": "Hello"}]}


@click.command()
@click.option("--months", default=12, type=click.IntRange(0, 12), show_default=True)
@click.option("--tenants", default=5_000, show_default=True)
def main(months, tenants):
    port, (key, secret) = free_port(), mint_key("tenant", tenant="acme")
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(sys.executable, "-m", "fleetmeter_producers.simulated", SERVER, port) as server,
    ):
        site = Site(folder)
        books = Books(site.data_dir)
        books.store(price(per_million_output=1), {"type": "budget", "tenant": "acme", "limit": "1000"}, key)
        for month in (f"2026-{number:02}" for number in range(1, months + 1)):
            used = {"ended_at": f"{month}-15T10:00:00Z", "output_tokens": 10**6}
            books.store(*(call(tenant=f"team-{number}", **used) for number in range(tenants)))
            site.run_here("close", month, "--force")
        server.wait_for_port(port)
        with site.up(f"http://127.0.0.1:{port}") as up, ThreadPoolExecutor(1) as thread:
            client = httpx.Client(base_url=up.proxy_url, headers={"Authorization": f"Bearer {secret}"}, timeout=60)
            call_s(client)
            command, waits_s = thread.submit(timed, folder, "key", "create", "--tenant", "globex"), []
            while not command.done():
                waits_s.append(call_s(client))
                time.sleep(0.02)
            [api] = (child for child in psutil.Process(up.pid).children() if "api" in child.cmdline())
            click.echo(
                f"After {months} closings, `key create` took {command.result()}. The slowest of {len(waits_s)} "
                f"calls under a budget took {max(waits_s) * 1000:.0f} ms. The API has {api.memory_info().rss >> 20} MB."
            )


def call_s(client):
    began_s = time.monotonic()
    client.post("/v1/chat/completions", json=CHAT).raise_for_status()
    return time.monotonic() - began_s


if __name__ == "__main__":
    main()
