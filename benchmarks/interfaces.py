"""Times every command and route on ledgers of several sizes, with peak memory.

python -m benchmarks.interfaces [--calls 50000 5000000 50000000] [--skip rebuild]

`proxy`, `worker`, `up`, `probe` and `demo` have benchmarks of their own, or do not depend on the ledger's size.
"""

import argparse
import shlex
import sys
import time
from collections import defaultdict
from pathlib import Path

import httpx

from benchmarks import traffic
from benchmarks.stopwatch import timed
from tests.support.books import call, ndjson
from tests.support.processes import fleetmeter_daemon, free_port

MONTH = "since=2026-12-01T00:17:00Z&until=2026-12-30T23:11:00Z"
SETUP = [
    "node gpu-00 --per-gpu-hour 4.40 --from 2026-12-01",
    "provider model local qwen3-coder --per-second 0.0005",
    "budget set --tenant tenant-00 --limit 100000",
    "tenant tenant-01 --data local",
    "import usage.csv --set tenant=acme --set node=log --set provider=azure --set model=conv",
]
COMMANDS = [
    "--help",
    "usage",
    "usage --by job --since 2026-12-24 --format csv",
    'sql "SELECT tenant, sum(cost) FROM calls GROUP BY ALL"',
    "prices list",
    "budget list",
    "gpus",
    "export --month 2026-12 --output statement.xlsx",
    "diagnose",
    "retries",
    "size --model llama-70b --growth 2 --per-gpu-hour 4.40",
    "verify",
    "rebuild",
    "close 2026-12 --force",
    # Last, since the API would ask for it.
    "key create --role admin",
]
ROUTES = [
    *("/healthz", "/metrics", "/v1/pipeline", "/v1/nodes", "/v1/caps", "/v1/throttles", "/v1/budgets"),
    f"/v1/usage?by=tenant&bucket=day&{MONTH}",
    f"/v1/speed?{MONTH}",
    "/v1/calls",
    f"/v1/calls?sort=slowest&{MONTH}",
    "/v1/calls?search=nowhere",
    *("/v1/gpu-cost", "/v1/export?month=2026-12", "/v1/diagnosis", "/v1/retries"),
    "/v1/size?model=llama-70b&growth=2&per_gpu_hour=4.40",
]


def time_routes(folder):
    port = free_port()
    with fleetmeter_daemon("api", "--port", port, cwd=folder) as api, httpx.Client(timeout=120) as client:
        api.wait_for_port(port)

        def milliseconds(method, route, **options):
            began = time.monotonic()
            reply = client.request(method, f"http://127.0.0.1:{port}{route}", **options)
            return f"{(time.monotonic() - began) * 1000:,.0f}" if reply.is_success else f"({reply.status_code})"

        for route in ROUTES:
            name = route.replace(MONTH, "since=…")
            yield f"GET {name}", f"{milliseconds('GET', route)}, then {milliseconds('GET', route)} ms"
        body = ndjson(*(call() for _ in range(1000)))
        yield "POST /v1/events", f"{milliseconds('POST', '/v1/events', content=body)} ms"
        peak_kb = Path(f"/proc/{api.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        yield "api, over all routes", f"{int(peak_kb) // 1024} MB"


def measure(calls, skipped):
    with traffic.scratch_copy(calls) as folder:
        rows = (f"2026-12-15T10:{second // 60:02}:{second % 60:02}Z,{second},9\n" for second in range(1000))
        (folder / "usage.csv").write_text("ended_at,input_tokens,output_tokens\n" + "".join(rows))
        yield from ((command, timed(folder, *shlex.split(command))) for command in SETUP)
        yield from time_routes(folder)
        yield from (
            (command, timed(folder, *shlex.split(command))) for command in COMMANDS if command.split()[0] not in skipped
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[50_000, 5_000_000, 50_000_000])
    parser.add_argument("--skip", nargs="+", default=[], metavar="COMMAND")
    options = parser.parse_args()
    table = defaultdict(list)
    for calls in options.calls:
        for name, figure in measure(calls, options.skip):
            print(f"{calls:>11,} {name}: {figure}", file=sys.stderr, flush=True)
            table[name].append(figure)
    print("| |", *(f"{calls:,} calls |" for calls in options.calls))
    print("| --- |" + " ---: |" * len(options.calls))
    for name, figures in table.items():
        print(f"| `{name}` |", *(f"{figure} |" for figure in figures))


if __name__ == "__main__":
    main()
