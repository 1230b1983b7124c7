"""The worker's rate and memory on a long backlog, with a small and a large ledger behind it.

python -m benchmarks.streams.scale [--stored 5000000 50000000] [--calls 2000000]
"""

import argparse
import tempfile

from benchmarks import traffic
from benchmarks.streams.topic import contend, fill
from tests.support.services import Broker


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, nargs="+", default=[5_000_000, 50_000_000])
    parser.add_argument("--calls", type=int, default=2_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Broker(scratch) as broker:
        task = fill(broker, calls=options.calls, calls_per_record=1)
        for stored in options.stored:
            with traffic.scratch_copy(stored) as folder:
                result = contend("with_fleetmeter.py", task, folder / "fleetmeter-data")
            assert result["totals"][1] == options.calls
            rate = options.calls / result["cpu_s"]
            print(f"{stored:>11,} stored: {rate:,.0f} calls a CPU-second, peak {result['peak_mb']:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
