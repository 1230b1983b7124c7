"""A month's statement and the GPU cost report, through the command line.

python -m benchmarks.statement --calls 5_000_000
"""

import argparse
import csv
import os
import shutil
import tempfile
from decimal import Decimal
from multiprocessing import get_context
from pathlib import Path

from benchmarks.pricing import run
from tests.support.services.downloads import CACHE

MONTH = "2026-12"
HOURS = 31 * 24
PER_GPU_HOUR = Decimal("4.40")


def prepare(folder, calls):
    """Link the shared ledger's files into a new one, give each node a cost, and say how many nodes there are."""
    from benchmarks.traffic import NODES, START, ledger_of
    from fleetmeter.writing import Writer
    from fleetmeter_core.control.finance import NodeCost
    from fleetmeter_core.settings import Settings

    data = folder / "fleetmeter-data"
    shutil.copytree(ledger_of(calls).data, data, copy_function=os.link)
    with Writer(Settings(data=str(data))) as writer:
        writer.store_events([NodeCost(node=node, per_gpu_hour=PER_GPU_HOUR, valid_from=START) for node in NODES])
    return len(NODES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5_000_000)
    calls = parser.parse_args().calls
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="statement-", dir=CACHE) as name:
        folder = Path(name)
        # In another process, since a child's peak memory starts from its parent's.
        with get_context("spawn").Pool(1) as pool:
            nodes = pool.apply(prepare, (folder, calls))
        commands = {
            f"export {kind}": ("export", "--month", MONTH, "--format", kind, "--output", kind)
            for kind in ("csv", "xlsx", "focus")
        }
        commands["gpus"] = ("gpus", "--by", "node,model")
        commands["gpu_cost view"] = ("sql", "SELECT tenant, sum(cost) FROM gpu_cost GROUP BY tenant")
        commands["close"] = ("close", MONTH)
        commands["export closed"] = ("export", "--month", MONTH, "--output", "closed")
        for label, command in commands.items():
            print(f"{label:14}{run(folder, *command)[1]}", flush=True)
        assert (folder / "closed").read_bytes() == (folder / "csv").read_bytes()
        rows = list(csv.DictReader((folder / "csv").read_text().splitlines()))
        assert sum(int(row["calls"]) for row in rows) == calls
        assert sum(Decimal(row["allocated_gpu_cost"]) for row in rows) == nodes * HOURS * PER_GPU_HOUR


if __name__ == "__main__":
    main()
