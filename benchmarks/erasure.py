"""Backing up, restoring and retention, through the command line.

python -m benchmarks.erasure --calls 5_000_000
"""

import argparse
import os
import shutil
import tempfile
from decimal import Decimal
from pathlib import Path

from benchmarks.finance import copy_with_users
from benchmarks.stopwatch import timed
from benchmarks.traffic import NODES, START
from fleetmeter_control.operations.months import close_month
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.settings import Settings
from fleetmeter_warehouse.kinds import schema_id
from fleetmeter_warehouse.ledger import Ledger
from tests.support.services.downloads import cached

COMMANDS = {
    "backup": ("backup", "backup"),
    "backup again": ("backup", "backup"),
    "restore": ("restore", "backup"),
    "retention": ("worker", "--drain", "--config", "retention.toml"),
}


def build(folder, calls):
    """A closed month with its split of GPU time, in which each user has calls in every file."""
    copy_with_users(folder, calls)
    with LedgerWriter(Settings(data=str(folder)), "benchmark") as writer:
        writer.store_changes([NodeCost(node=node, per_gpu_hour=Decimal(4), valid_from=START) for node in NODES])
        writer.step.settle()
        close_month(writer, month="2026-12", force=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5_000_000)
    parser.add_argument("--only", nargs="*", choices=COMMANDS, default=COMMANDS)
    options = parser.parse_args()
    original = cached(f"users-{options.calls}-{schema_id()}", lambda folder: build(folder, options.calls))
    with tempfile.TemporaryDirectory(dir=original.parent) as name:
        folder = Path(name)
        shutil.copytree(original / "ledger", folder / "fleetmeter-data/ledger", copy_function=os.link)
        (folder / "retention.toml").write_text("[ledger]\ndetail_months = 0\n")
        ledger = Ledger(Settings(data=str(folder / "fleetmeter-data")))
        for label in options.only:
            done = timed(folder, *COMMANDS[label])
            size_mb = sum(file.size for file in ledger.snapshot().all_files()) / 2**20
            print(f"{label:14}{done}; the ledger has {size_mb:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
