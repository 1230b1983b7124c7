"""A month's statement and the GPU cost report, through the command line.

python -m benchmarks.statement --calls 5_000_000
"""

import argparse
import csv
import time
from decimal import Decimal

from benchmarks.stopwatch import timed
from benchmarks.traffic import NODES, START, TENANTS, scratch_copy
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.settings import Settings

MONTH = "2026-12"
HOURS = 31 * 24
PER_GPU_HOUR = Decimal("4.40")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5_000_000)
    calls = parser.parse_args().calls
    with scratch_copy(calls) as folder:
        began = time.monotonic()
        with LedgerWriter(Settings(data=str(folder / "fleetmeter-data")), "test") as writer:
            writer.store_changes([NodeCost(node=node, per_gpu_hour=PER_GPU_HOUR, valid_from=START) for node in NODES])
        print(f"first split     {time.monotonic() - began:.2f} s", flush=True)
        # From the middle of the month, which is the most work for a statement.
        terms = ("tenant", TENANTS[0], "--from", f"{MONTH}-15")
        commands = {"markup": (*terms, "--markup", "-10"), "cost centre": (*terms, "--cost-center", "research")}
        commands["adjust"] = ("adjust", "--month", MONTH, "--shared", "--amount", "1000", "--reason", "On-call")
        for kind in ("csv", "xlsx", "focus"):
            commands[f"export {kind}"] = ("export", "--month", MONTH, "--format", kind, "--output", kind)
        commands["statement"] = ("statement", "--month", MONTH)
        commands["by cost centre"] = ("usage", "--by", "cost_center,model")
        commands["gpus"] = ("gpus", "--by", "node,model")
        commands["gpus by user"] = ("gpus", "--by", "user", "--format", "csv")
        commands["gpus explain"] = ("gpus", "--explain")
        commands["retries"] = ("retries",)
        commands["gpu_cost view"] = ("sql", "SELECT tenant, sum(cost) FROM gpu_cost GROUP BY tenant")
        commands["close"] = ("close", MONTH, "--force")
        commands["export closed"] = ("export", "--month", MONTH, "--output", "closed")
        for label, command in commands.items():
            print(f"{label:16}{timed(folder, *command)}", flush=True)
        assert (folder / "closed").read_bytes() == (folder / "csv").read_bytes()
        rows = list(csv.DictReader((folder / "csv").read_text().splitlines()))
        assert sum(int(row["calls"]) for row in rows) == calls
        assert sum(Decimal(row["allocated_gpu_cost"]) for row in rows) == len(NODES) * HOURS * PER_GPU_HOUR


if __name__ == "__main__":
    main()
