"""Importing a month of calls from CSV and re-pricing all of it, through the command line.

python -m benchmarks.pricing --calls 5_000_000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from decimal import Decimal
from multiprocessing import get_context
from pathlib import Path

COLUMNS = [
    *("sent_at", "ended_at", "tenant", "job", "node", "provider", "model", "outcome"),
    *("input_tokens", "cached_tokens", "output_tokens"),
]


def write_files(folder, calls):
    """A log without ids, so that every row is hashed, and two price lists for all its models."""
    import pyarrow.compute as pc
    import pyarrow.csv

    from benchmarks.traffic import MODELS, PROVIDERS, START, call_tables

    output_tokens = 0
    with (folder / "usage.csv").open("wb") as log:
        for table in call_tables(calls):
            options = pyarrow.csv.WriteOptions(include_header=not log.tell(), quoting_style="none")
            pyarrow.csv.write_csv(table.select(COLUMNS), log, options)
            output_tokens += pc.sum(table["output_tokens"]).as_py()
    for name, output_rate in (("prices", 2), ("corrected", 3)):
        rows = (
            f"{provider},{model},{START.date()},0.25,{output_rate}\n"
            for provider, model in zip(PROVIDERS, MODELS, strict=True)
        )
        header = "provider,model,valid_from,per_million_input,per_million_output\n"
        (folder / f"{name}.csv").write_text(header + "".join(rows))
    return output_tokens


def run(folder, *arguments):
    """What a command printed, and the time and memory that it took."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "fleetmeter", *arguments]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        output,
        f"{time.perf_counter() - started:7.1f} s {usage.ru_utime + usage.ru_stime:7.1f} s of CPU {peak_mb:6,.0f} MB",
    )


def totals(folder):
    output, _ = run(folder, "sql", "--format", "json", "SELECT count(*) AS calls, sum(cost) AS cost FROM calls")
    [row] = json.loads(output)
    return row["calls"], Decimal(row["cost"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5_000_000)
    parser.add_argument("--again", action="store_true", help="Also time a second import of the same file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fleetmeter-benchmark-") as name:
        folder = Path(name)
        # In another process, since a child's peak memory starts from its parent's.
        with get_context("spawn").Pool(1) as pool:
            output_tokens = pool.apply(write_files, (folder, options.calls))
        print(f"{options.calls:,} calls, {(folder / 'usage.csv').stat().st_size / 2**20:,.0f} MB of CSV", flush=True)
        run(folder, "prices", "import", "prices.csv")
        for label in ("import", "import again")[: 1 + options.again]:
            print(f"{label:14}{run(folder, 'import', 'usage.csv')[1]}", flush=True)
        calls, cost = totals(folder)
        print(f"{'re-price all':14}{run(folder, 'prices', 'import', 'corrected.csv')[1]}", flush=True)
        assert calls == options.calls
        assert totals(folder) == (calls, cost + Decimal(output_tokens) / 10**6)


if __name__ == "__main__":
    main()
