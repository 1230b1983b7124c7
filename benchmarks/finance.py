"""Each command and route of finance on a month of calls.

python -m benchmarks.finance [--calls 50_000 5_000_000 50_000_000] [--skip reassign fx forget user]

Every node has a spot price, one local model has no price, and each user has calls in every file.
The goals are those for 5 million calls.
"""

import argparse
import csv
import os
import re
import shutil
import tempfile
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx

from benchmarks.stopwatch import timed
from benchmarks.traffic import DAYS, MODELS, NODES, PROVIDERS, START, TENANTS, ZONE, ledger_of
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.prices import ExchangeRate, Price
from fleetmeter_core.settings import Settings
from fleetmeter_warehouse.kinds import schema_id
from tests.imports import exports
from tests.imports.test_node_costs import bill, charge
from tests.support.processes import fleetmeter_daemon, free_port
from tests.support.services.downloads import cached

MONTH = "2026-12"
MONTH_START = datetime(2026, 12, 1, tzinfo=ZoneInfo(ZONE)).astimezone(UTC)
HOURS = [f"{MONTH_START + timedelta(hours=hour):%FT%R}" for hour in range(31 * 24)]
SPOT_PRICES = [3 + Decimal(hour % 97) / 100 for hour in range(len(HOURS))]

ANSWER_S, REWRITE_S = 3, 30
# In this order, since each finds the books as those before it left them.
COMMANDS = {
    "nodes import focus.csv": REWRITE_S,
    "nodes list": ANSWER_S,
    # From the middle of the month, which is the most work for a statement.
    f"tenant {TENANTS[0]} --from {MONTH}-15 --markup -10": ANSWER_S,
    f"tenant {TENANTS[0]} --from {MONTH}-15 --cost-center research": ANSWER_S,
    f"adjust --month {MONTH} --shared --amount 1000 --reason on-call": ANSWER_S,
    "usage --by cost_center,model": ANSWER_S,
    f"forecast --on {MONTH}-30": ANSWER_S,
    f"explain --month {MONTH}": ANSWER_S,
    "reconcile usage.csv": ANSWER_S,
    "reconcile cost.csv": ANSWER_S,
    "import usage.csv": ANSWER_S,
    "reconcile cost.csv --book --reason invoice": ANSWER_S,
    f"reassign --tenant {TENANTS[1]} --to renamed --reason rename": REWRITE_S,
    f"reassign --tenant {TENANTS[2]} --to {TENANTS[3]} --reason merger": REWRITE_S,
    f"fx CHF 1.2 --from {MONTH}-01": REWRITE_S,
    f"statement --month {MONTH}": ANSWER_S,
    **{f"export --month {MONTH} --format {kind} --output {kind}": ANSWER_S for kind in ("csv", "focus", "xlsx")},
    f"statement --month {MONTH} --by user --tenant {TENANTS[9]}": ANSWER_S,
    f"gpus --since {MONTH}-01 --by user": ANSWER_S,
    f"close {MONTH} --dry-run": ANSWER_S,
    f"close {MONTH} --force": ANSWER_S,
    f"export --month {MONTH} --output closed": ANSWER_S,
    "forget --user user-7": REWRITE_S,
}
# They are asked before the month is closed, as the dashboard asks them.
ROUTES = [
    *(f"statement?month={MONTH}&by={by}" for by in ("tenant", "provider,model", "node,tenant", "tenant,job")),
    f"statement?month={MONTH}&by=user&tenant={TENANTS[9]}",
    f"gpu-cost?since={MONTH}-01&until=2027-01-01",
    f"gpu-cost?since={MONTH}-01&until=2027-01-01&by=user&tenant={TENANTS[9]}",
    f"gpu-work?since={MONTH}-01&until=2027-01-01",
    f"forecast?on={MONTH}-30",
    f"explain?month={MONTH}",
    *(f"export?month={MONTH}&format={kind}" for kind in ("csv", "xlsx")),
    "node-costs?history=true",
]


def build(folder, calls):
    shutil.copytree(ledger_of(calls).data_dir / "ledger", folder / "ledger", copy_function=os.link)
    with LedgerWriter(Settings(data=str(folder)), "benchmark") as writer:
        unpriced = Price(provider=PROVIDERS[0], model=MODELS[0], valid_from=START)
        rates = {"per_million_input": Decimal(1), "per_million_output": Decimal(5), "currency": "CHF"}
        in_francs = Price(provider=PROVIDERS[-1], model=MODELS[-1], valid_from=START, **rates)
        francs = ExchangeRate(currency="CHF", rate=Decimal("1.1"), valid_from=MONTH_START)
        writer.store_changes([unpriced, francs, in_francs])


def write_files(folder):
    days, projects = range(1, DAYS + 1), [f"project-{number}" for number in range(50)]
    usage = (exports.openai_usage(day, 700, 10**6, 10**5, 0, MODELS[-1], name) for day in days for name in projects)
    (folder / "usage.csv").write_text(exports.csv(exports.OPENAI_USAGE, *usage))
    cost = (f'{exports.december(day)},2.125,usd,"{MODELS[-1]}, input",{name},' for day in days for name in projects)
    (folder / "cost.csv").write_text(exports.csv(exports.OPENAI_COST, *cost))
    charges = (charge(hour, 1, price, node) for node in NODES for hour, price in zip(HOURS, SPOT_PRICES, strict=True))
    (folder / "focus.csv").write_text(bill(*charges))


def time_routes(folder, skipped):
    port = free_port()
    with fleetmeter_daemon("api", "--port", port, cwd=folder) as api, httpx.Client(timeout=120) as client:
        api.wait_for_port(port)

        def ask(route):
            began = time.monotonic()
            reply = client.get(f"http://127.0.0.1:{port}/v1/{route}")
            return f"{time.monotonic() - began:.2f} s" if reply.is_success else f"status {reply.status_code}"

        for route in (route for route in ROUTES if skipped.isdisjoint(re.split("[=&]", route))):
            print(f"{f'GET /v1/{route}':65} {ask(route)}, then {ask(route)}", flush=True)


def measure(calls, skipped):
    original = cached(f"finance-{calls}-{schema_id()}", lambda folder: build(folder, calls))
    with tempfile.TemporaryDirectory(dir=original.parent) as name:
        folder = Path(name)
        shutil.copytree(original / "ledger", folder / "fleetmeter-data/ledger", copy_function=os.link)
        write_files(folder)
        for line, goal_s in COMMANDS.items():
            if line.endswith("--dry-run"):
                time_routes(folder, skipped)
            if skipped.isdisjoint(line.split()):
                done = timed(folder, *line.split())
                print(f"{line:65} {done}{f', over {goal_s} s' * (done.seconds > goal_s)}", flush=True)
        assert (folder / "closed").read_bytes() == (folder / "csv").read_bytes()
        rows = list(csv.DictReader((folder / "csv").read_text().splitlines()))
        assert sum(int(row["calls"]) for row in rows) == calls
        assert sum(Decimal(row["allocated_gpu_cost"]) for row in rows) == len(NODES) * sum(SPOT_PRICES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, nargs="+", default=[5_000_000])
    parser.add_argument(
        "--skip", nargs="+", default=[], choices=["reassign", "fx", "forget", "user"], help="These rewrite calls."
    )
    options = parser.parse_args()
    for calls in options.calls:
        print(f"{calls:,} calls")
        measure(calls, set(options.skip))


if __name__ == "__main__":
    main()
