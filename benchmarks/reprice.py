"""Importing a month of calls from CSV and re-pricing all of it, through the command line.

python -m benchmarks.reprice --calls 5_000_000
"""

import argparse
import json
import tempfile
from decimal import Decimal
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.stopwatch import timed
from benchmarks.traffic import MODELS, PROVIDERS, START, call_tables

COLUMNS = [
    *("sent_at", "ended_at", "tenant", "job", "node", "provider", "model", "outcome"),
    *("input_tokens", "cached_tokens", "output_tokens"),
]


def write_files(folder, calls):
    """A log without ids, so that every row is hashed, and two price lists for all its models."""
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


def totals(folder):
    done = timed(folder, "sql", "--format", "json", "SELECT count(*) AS calls, sum(cost) AS cost FROM calls")
    [row] = json.loads(done.output)
    return row["calls"], Decimal(row["cost"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5_000_000)
    parser.add_argument("--again", action="store_true", help="Also time a second import of the same file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fleetmeter-benchmark-") as name:
        folder = Path(name)
        output_tokens = write_files(folder, options.calls)
        print(f"{options.calls:,} calls, {(folder / 'usage.csv').stat().st_size / 2**20:,.0f} MB of CSV", flush=True)
        timed(folder, "prices", "import", "prices.csv")
        for label in ("import", "import again")[: 1 + options.again]:
            print(f"{label:14}{timed(folder, 'import', 'usage.csv')}", flush=True)
        calls, cost = totals(folder)
        print(f"{'re-price all':14}{timed(folder, 'prices', 'import', 'corrected.csv')}", flush=True)
        assert calls == options.calls
        assert totals(folder) == (calls, cost + Decimal(output_tokens) / 10**6)


if __name__ == "__main__":
    main()
