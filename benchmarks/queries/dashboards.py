"""Dashboards stay open on 30 days while calls come in, and a worker commits them every second.

python -m benchmarks.queries.dashboards [--calls 50000000] [--dashboards 20] [--seconds 60] [--rate 1000]
"""

import argparse
import asyncio
import random
import time
from datetime import timedelta

import aiohttp
import numpy as np

from benchmarks import traffic
from benchmarks.queries.peers import api_of
from benchmarks.queries.questions import COST_PAGE, FLEET_PAGE, a_range
from tests.support.processes import fleetmeter_daemon

# As in the dashboard itself, which asks all of a page's questions at once, and again this long after the answers.
REFRESH_S = 10
END = traffic.START + timedelta(days=traffic.DAYS)


async def ask(session, question, since):
    started = time.perf_counter()
    async with session.get(question.route, params=question.parameters(since, END + timedelta(days=1))) as answer:
        await answer.read()
    return question.title, time.perf_counter() - started


async def dashboard(session, number, until_s):
    choose = random.Random(number)
    page, (since, _) = (FLEET_PAGE, COST_PAGE)[number % 2], a_range(choose)
    timings = []
    await asyncio.sleep(choose.uniform(0, REFRESH_S))
    while time.monotonic() < until_s:
        since += timedelta(seconds=REFRESH_S)
        timings += await asyncio.gather(*(ask(session, question, since) for question in page))
        await asyncio.sleep(min(REFRESH_S, until_s - time.monotonic()))
    return timings


async def send(session, bodies):
    """A body each second. Returns how long each took to be on disk."""
    started_s, waits = time.monotonic(), []
    for second, body in enumerate(bodies):
        await asyncio.sleep(started_s + second - time.monotonic())
        sent_s = time.monotonic()
        async with session.post("events", data=body):
            waits.append(time.monotonic() - sent_s)
    return waits


def new_calls(rate, seconds):
    """A body for each second, of calls that end just after the ledger's own."""
    calls = next(traffic.call_tables(rate * seconds * traffic.DAYS)).slice(0, rate * seconds)
    day, next_day = (f'"{time:%F}T'.encode() for time in (traffic.START, END))
    lines = [line.replace(day, next_day) for line in traffic.event_lines(calls)]
    return [b"".join(lines[start : start + rate]) for start in range(0, len(lines), rate)]


async def measure(url, options):
    bodies = new_calls(options.rate, options.seconds)
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        for question in (*FLEET_PAGE, *COST_PAGE):
            await ask(session, question, traffic.START)
        until_s = time.monotonic() + options.seconds
        viewers = (dashboard(session, number, until_s) for number in range(options.dashboards))
        waits, *timings = await asyncio.gather(send(session, bodies), *viewers)
        await asyncio.sleep(3)
        async with session.get("usage", params={"since": END.isoformat()}) as answer:
            stored = (await answer.json())["total"]["calls"]
    timings = [timing for of_one in timings for timing in of_one]
    for title in dict(timings):
        print(summary(title, [seconds for asked, seconds in timings if asked == title]))
    print(summary("ALL QUESTIONS", [seconds for _, seconds in timings]))
    print(summary("POST /v1/events", waits))
    print(f"{stored:,} of {options.rate * options.seconds:,} new calls could be queried 3 s later")


def summary(title, seconds):
    p50, p95, most = np.percentile(seconds, [50, 95, 100]) * 1000
    return f"{title:32} {len(seconds):4} requests, p50 {p50:4.0f} ms, p95 {p95:4.0f} ms, most {most:4.0f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50_000_000)
    parser.add_argument("--dashboards", type=int, default=20)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--rate", type=int, default=1_000, help="New calls a second")
    options = parser.parse_args()
    with traffic.scratch_copy(options.calls) as folder:
        data = folder / "fleetmeter-data"
        with fleetmeter_daemon("worker", "--data", data, cwd=folder) as worker, api_of(data) as url:
            worker.wait_for_output("Worker reading")
            print(f"{options.calls:,} calls, {options.rate:,} more a second, {options.dashboards} dashboards")
            asyncio.run(measure(url, options))


if __name__ == "__main__":
    main()
