"""The commands that rewrite a month of calls: `reassign` and `fx`. Every node has a cost.

python -m benchmarks.reassign --calls 5_000_000
"""

import argparse
import json
from decimal import Decimal

from benchmarks.stopwatch import timed
from benchmarks.traffic import MODELS, NODES, PROVIDERS, START, TENANTS, scratch_copy
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.settings import Settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5_000_000)
    options = parser.parse_args()
    with scratch_copy(options.calls) as folder:
        with LedgerWriter(Settings(data=str(folder / "fleetmeter-data")), "benchmark") as writer:
            writer.store_changes([NodeCost(node=node, per_gpu_hour=Decimal(4), valid_from=START) for node in NODES])

        def show(label, *arguments):
            done = timed(folder, *arguments)
            print(f"{label:22}{done}  {max(done.output.splitlines(), key=lambda line: ' calls' in line)}", flush=True)

        show("rename a tenant", "reassign", "--tenant", TENANTS[0], "--to", "renamed", "--reason", "benchmark")
        [move] = json.loads(timed(folder, "reassign", "--format", "json").output)
        show("undo that", "reassign", "--undo", move["id"])
        show("merge two tenants", "reassign", "--tenant", TENANTS[0], "--to", TENANTS[1], "--reason", "benchmark")
        timed(folder, "fx", "CHF", "1.1")
        rates = ("--per-million-input", "1", "--per-million-output", "5", "--currency", "CHF")
        show("a price in CHF", "provider", "model", PROVIDERS[-1], MODELS[-1], *rates, "--from", str(START.date()))
        show("correct its rate", "fx", "CHF", "1.2", "--from", str(START.date()))


if __name__ == "__main__":
    main()
