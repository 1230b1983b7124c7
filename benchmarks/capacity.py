"""How long `diagnose`, `retries` and `size` take on one week of calls, as commands and as routes.

python -m benchmarks.capacity [CALLS_IN_THE_WEEK] [RUNS] [MODELS_ON_EACH_NODE]

With the last, the fleet has 500 nodes and 300 models, one of which runs on every node. Only `diagnose` is timed.
"""

import json
import statistics
import sys
import time
import urllib.request
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks.traffic import ledger_of
from fleetmeter_streams.forget import with_column
from tests.support.processes import fleetmeter, fleetmeter_daemon, free_port

# Each with its route, its options and its target in seconds.
REPORTS = [
    ("diagnose", "diagnosis", {}, 2),
    ("retries", "retries", {}, 2),
    ("size", "size", {"growth": "3", "per_gpu_hour": "4.40", "against": "openai/gpt-cloud"}, 10),
    ("size", "size", {"agents": "500", "per_gpu_hour": "4.40"}, 10),
]


def on_large_fleet(models_on_each, calls):
    random = np.random.default_rng(calls["ended_at"][0].value)
    node, place = random.integers(500, size=len(calls)), random.integers(models_on_each, size=len(calls))
    model = np.where(place == 0, 0, 1 + (node * models_on_each + place) % 299)
    nodes, models = pa.array([f"gpu-{n}" for n in range(500)]), pa.array([f"model-{n}" for n in range(300)])
    return with_column(with_column(calls, "node", nodes.take(node)), "model", models.take(model))


def ledger_of_week(calls, models_on_each=0):
    large = {"variant": f"-large-{models_on_each}", "vary": partial(on_large_fleet, models_on_each)}
    return ledger_of(calls, days=7, **large if models_on_each else {})


def median_s(runs, work, *arguments):
    times_s = []
    for _ in range(runs):
        began = time.perf_counter()
        rows = work(*arguments)
        times_s.append(time.perf_counter() - began)
        assert rows
    return statistics.median(times_s)


def command_rows(data, command, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return json.loads(fleetmeter(command, *flags, "--data", data, "--format", "json", cwd=data).stdout)


def route_rows(url, options):
    with urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(options)}") as answer:
        return json.load(answer)["data"]


def main(calls=5_000_000, runs=3, models_on_each=0):
    data, port = ledger_of_week(calls, models_on_each).data, free_port()
    print(f"{calls:,} calls in a week, median of {runs}")
    with fleetmeter_daemon("api", "--port", port, "--data", data, cwd=data) as api:
        api.wait_for_port(port)
        for command, route, options, target_s in REPORTS[:1] if models_on_each else REPORTS:
            command_s = median_s(runs, command_rows, data, command, options)
            route_s = median_s(runs, route_rows, f"http://127.0.0.1:{port}/v1/{route}", options)
            name = " ".join([command, *list(options)[:1]])
            print(f"{name:12} command {command_s:5.2f} s   route {route_s:5.2f} s   target {target_s} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
