"""Each command of finance on a month of calls, through the command line.

python -m benchmarks.finance --calls 5_000_000

Every node has a cost, one local model has no price, and each user has calls in every file.
"""

import argparse
import csv
import os
import shutil
import tempfile
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.stopwatch import timed
from benchmarks.traffic import DAYS, MODELS, NODES, PROVIDERS, START, TENANTS, ledger_of
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.prices import ExchangeRate, Price
from fleetmeter_core.settings import Settings
from fleetmeter_streams.forget import with_column
from fleetmeter_streams.redact import Redaction
from fleetmeter_warehouse.kinds import schema_id
from tests.imports import exports
from tests.imports.test_node_costs import bill, charge
from tests.support.services.downloads import cached

MONTH = "2026-12"
USERS = pa.array([f"user-{number}" for number in range(5_000)])
HOURS = [f"{START + timedelta(hours=hour):%FT%R}" for hour in range(31 * 24)]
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
    f"close {MONTH} --dry-run": ANSWER_S,
    f"close {MONTH} --force": ANSWER_S,
    f"export --month {MONTH} --output closed": ANSWER_S,
    "forget --user user-7": REWRITE_S,
}


def copy_with_users(folder, calls):
    def with_users(snapshot, file):
        users = USERS.take(np.random.default_rng(file.first_us).integers(len(USERS), size=file.rows))
        return with_column(snapshot.store.read(file), "user", users)

    shutil.copytree(ledger_of(calls).data_dir / "ledger", folder / "ledger", copy_function=os.link)
    with LedgerWriter(Settings(data=str(folder)), "benchmark") as writer:
        Redaction(with_users).commit(writer.ledger, lambda snapshot: snapshot.files("call"))


def build(folder, calls):
    copy_with_users(folder, calls)
    with LedgerWriter(Settings(data=str(folder)), "benchmark") as writer:
        unpriced = Price(provider=PROVIDERS[0], model=MODELS[0], valid_from=START)
        rates = {"per_million_input": Decimal(1), "per_million_output": Decimal(5), "currency": "CHF"}
        in_francs = Price(provider=PROVIDERS[-1], model=MODELS[-1], valid_from=START, **rates)
        writer.store_changes([unpriced, ExchangeRate(currency="CHF", rate=Decimal("1.1"), valid_from=START), in_francs])


def write_files(folder):
    days, projects = range(1, DAYS + 1), [f"project-{number}" for number in range(50)]
    usage = (exports.openai_usage(day, 700, 10**6, 10**5, 0, MODELS[-1], name) for day in days for name in projects)
    (folder / "usage.csv").write_text(exports.csv(exports.OPENAI_USAGE, *usage))
    cost = (f'{exports.december(day)},2.125,usd,"{MODELS[-1]}, input",{name},' for day in days for name in projects)
    (folder / "cost.csv").write_text(exports.csv(exports.OPENAI_COST, *cost))
    charges = (charge(hour, 1, price, node) for node in NODES for hour, price in zip(HOURS, SPOT_PRICES, strict=True))
    (folder / "focus.csv").write_text(bill(*charges))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5_000_000)
    calls = parser.parse_args().calls
    original = cached(f"finance-{calls}-{schema_id()}", lambda folder: build(folder, calls))
    with tempfile.TemporaryDirectory(dir=original.parent) as name:
        folder = Path(name)
        shutil.copytree(original / "ledger", folder / "fleetmeter-data/ledger", copy_function=os.link)
        write_files(folder)
        for line, goal_s in COMMANDS.items():
            done = timed(folder, *line.split())
            print(f"{line:65}{done}{f', over {goal_s} s' * (done.seconds > goal_s)}", flush=True)
        assert (folder / "closed").read_bytes() == (folder / "csv").read_bytes()
        rows = list(csv.DictReader((folder / "csv").read_text().splitlines()))
        assert sum(int(row["calls"]) for row in rows) == calls
        assert sum(Decimal(row["allocated_gpu_cost"]) for row in rows) == len(NODES) * sum(SPOT_PRICES)


if __name__ == "__main__":
    main()
