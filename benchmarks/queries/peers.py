"""The dashboard's 30-day questions: Fleetmeter over HTTP, beside ClickHouse in process, on the same calls.

python -m benchmarks.queries.peers [--calls 50000000] [--rounds 3] [--only PATTERN]

Each question goes to a newly started API. ClickHouse runs throughout, and both find their files in the page cache.
"""

import argparse
import contextlib
import json
import random
import re
import statistics
import time
from decimal import Decimal

import httpx

from benchmarks import traffic
from benchmarks.queries.clickhouse import clickhouse_of
from benchmarks.queries.questions import QUESTIONS, a_range
from tests.support.processes import fleetmeter_daemon, free_port

PERCENTILE_ERROR_MAX = 0.02
# ClickHouse holds the speeds as 32-bit floats.
MEAN_ERROR_MAX = 1e-6


@contextlib.contextmanager
def api_of(data_dir):
    port = free_port()
    with fleetmeter_daemon("api", "--port", port, "--data", data_dir, cwd=data_dir) as api:
        api.wait_for_url(f"http://127.0.0.1:{port}/openapi.json")
        yield f"http://127.0.0.1:{port}/v1/"


def ask_api(client, question, period):
    started = time.perf_counter()
    answer = client.get(question.route, params=question.parameters(*period)).raise_for_status()
    return time.perf_counter() - started, json.loads(answer.content, parse_float=Decimal)["data"]


def compare(question, ours, theirs, *, percentiles):
    """Raise unless the answers agree, and return the worst percentile's error."""
    worst = 0
    for row, other in zip(ours, theirs, strict=True):
        assert all(row[key].startswith(other[key]) for key in question.keys), (row, other)
        for name in question.columns:
            value, expected = Decimal(row[name]), Decimal(other[f"_{name}"])
            if name.endswith(("_p50", "_p95", "_p99")):
                worst = max(worst, abs(value / expected - 1) if percentiles else 0)
            elif name.endswith("_mean"):
                assert abs(value / expected - 1) < MEAN_ERROR_MAX, (name, row, other)
            else:
                assert value == expected, (name, row, other)
    assert worst <= PERCENTILE_ERROR_MAX, f"{question.title}: a percentile is off by {worst:.2%}"
    return worst


def race(question, client, clickhouse, rounds, days):
    """Each round has a new range, and the contenders take turns. The first round is told apart."""
    ranges = random.Random(question.title)
    our_times, their_times = [], []
    for _ in range(1 + rounds):
        period = a_range(ranges, days)
        our_s, ours = ask_api(client, question, period)
        their_s, theirs = clickhouse.ask(question.sql(*period))
        compare(question, ours, theirs, percentiles=False)
        our_times.append(our_s * 1000)
        their_times.append(their_s * 1000)
    error = "equal"
    if question.route == "speed":
        exact = clickhouse.ask(question.sql(*period, exact=True))[1]
        error = f"{compare(question, ours, exact, percentiles=True):.1%}"
    pairs = (our_times[0], their_times[0]), (statistics.median(our_times[1:]), statistics.median(their_times[1:]))
    cells = (f"{our_ms:,.0f} | {their_ms:,.0f} | {their_ms / our_ms:.1f}" for our_ms, their_ms in pairs)
    print("", question.title, *cells, error, "", sep=" | ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--days", type=int, default=traffic.DAYS)
    parser.add_argument("--only", default="", help="Only the questions whose title matches this pattern")
    options = parser.parse_args()
    settings = traffic.ledger_of(options.calls, options.days)
    with clickhouse_of(settings) as clickhouse:
        print(f"{options.calls:,} calls, median ms. ClickHouse {clickhouse.ask('SELECT version() AS v')[1][0]['v']}")
        print(" | question | first ask | ClickHouse's | ratio | later asks | ClickHouse's | ratio | answers |")
        print(" | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
        for question in QUESTIONS:
            if re.search(options.only, question.title):
                with api_of(settings.data_dir) as url, httpx.Client(base_url=url, timeout=60) as client:
                    race(question, client, clickhouse, options.rounds, options.days)


if __name__ == "__main__":
    main()
