"""Times `verify` on a month in which a node has a cost: the first run, the next, and one after a new price.

python -m benchmarks.verify [--calls 50000000] [--rebuild]
"""

import argparse
import shlex

from benchmarks import traffic
from benchmarks.stopwatch import timed

STEPS = {
    "splitting the month's GPU time": "node gpu-00 --per-gpu-hour 4.40 --from 2026-12-01",
    "the first verify": "verify",
    "the next verify": "verify",
    "a price for the last day": "provider model local qwen3-coder --per-second 0.0005 --from 2026-12-30",
    "verify after that price": "verify",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50_000_000)
    parser.add_argument("--rebuild", action="store_true")
    options = parser.parse_args()
    with traffic.scratch_copy(options.calls) as folder:
        for name, command in (STEPS | {"rebuild": "rebuild"} if options.rebuild else STEPS).items():
            print(f"{name}: {timed(folder, *shlex.split(command))}", flush=True)


if __name__ == "__main__":
    main()
