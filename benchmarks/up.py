"""`fleetmeter up` in front of a real llama.cpp: how soon a call can be queried, and what idling costs."""

import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

import click
import httpx
import openai
import psutil

from tests.support.processes import wait_until
from tests.support.services import MODEL, Broker, llama_cpp
from tests.support.sites import Site


@click.command()
@click.option("--calls", default=20, show_default=True)
@click.option("--idle-s", default=60, show_default=True)
@click.option("--only", type=click.Choice(["embedded", "kafka"]))
def main(calls, idle_s, only):
    for mode in [only] if only else ["embedded", "kafka"]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            kafka = {"servers": stack.enter_context(Broker(folder / "broker")).address} if mode == "kafka" else None
            up = stack.enter_context(Site(folder / "site", kafka=kafka).up(stack.enter_context(llama_cpp())))
            first_s, *delays_s = (delay_until_queryable_s(up, number) for number in range(1, calls + 2))
            shares = idle_percent_of_a_core(up, idle_s)
        click.echo(
            f"{mode}: from a reply's end until /v1/usage counts it, median {statistics.median(delays_s):.2f} s and "
            f"at most {max(delays_s):.2f} s of {calls} calls ({first_s:.2f} s for the one right after the start). "
            f"Idle for {idle_s} s: {sum(shares):.2f}% of a core in {len(shares)} processes."
        )


def delay_until_queryable_s(up, call_count):
    def counted():
        return sum(row["calls"] for row in api.get("/v1/usage").json()["data"]) == call_count

    # So that calls end at any point of the worker's round.
    time.sleep(random.random())
    with openai.OpenAI(base_url=f"{up.proxy_url}/v1", api_key="-") as client, httpx.Client(base_url=up.api_url) as api:
        client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "Hello"}], max_tokens=4)
        ended_at_s = time.monotonic()
        wait_until(counted)
        return time.monotonic() - ended_at_s


def idle_percent_of_a_core(up, idle_s):
    supervisor = psutil.Process(up.pid)
    processes = [supervisor, *supervisor.children(recursive=True)]
    time.sleep(2)
    for process in processes:
        process.cpu_percent()
    time.sleep(idle_s)
    return [process.cpu_percent() for process in processes]


if __name__ == "__main__":
    main()
