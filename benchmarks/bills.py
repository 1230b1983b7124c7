"""Providers' files, nodes' costs from a bill, `forecast` and `explain`, through the command line.

python -m benchmarks.bills --calls 5_000_000
"""

import argparse
from datetime import timedelta

from benchmarks.stopwatch import timed
from benchmarks.traffic import DAYS, NODES, START, scratch_copy
from tests.imports import exports
from tests.imports.test_node_costs import bill, charge


def write_files(folder):
    days, projects = range(1, DAYS + 1), [f"project-{number}" for number in range(50)]
    usage = (exports.openai_usage(day, 700, 10**6, 10**5, 0, "gpt-cloud", name) for day in days for name in projects)
    (folder / "usage.csv").write_text(exports.csv(exports.OPENAI_USAGE, *usage))
    cost = (f'{exports.december(day)},2.125,usd,"gpt-cloud, input",{name},' for day in days for name in projects)
    (folder / "cost.csv").write_text(exports.csv(exports.OPENAI_COST, *cost))
    hours = [f"{START + timedelta(hours=hour):%FT%R}" for hour in range(DAYS * 24)]
    charges = (charge(hour, 1, 3 + place % 97 / 100, node) for node in NODES for place, hour in enumerate(hours))
    (folder / "focus.csv").write_text(bill(*charges))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5_000_000)
    with scratch_copy(parser.parse_args().calls) as folder:
        write_files(folder)
        for line in (
            "reconcile usage.csv",
            "reconcile cost.csv",
            "reconcile cost.csv --book --reason invoice",
            "import usage.csv",
            "nodes import focus.csv",
            "nodes list",
            "forecast --on 2026-12-30",
            "explain --month 2026-12",
        ):
            print(f"{line:45}{timed(folder, *line.split())}", flush=True)


if __name__ == "__main__":
    main()
