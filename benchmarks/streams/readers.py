"""The worker's decoding beside Arrow's and DuckDB's JSON readers: CPU µs for a call and its timing, on one thread.

python -m benchmarks.streams.readers

The readers get only the columns that these calls use. Unlike the worker, they check no range, length or missing field,
join no timing to its call, and fail whole on one bad line. DuckDB also takes "5" for 5.
"""

import statistics
import tempfile
import time
from itertools import batched

import duckdb
import pyarrow as pa
import pyarrow.json

from benchmarks import traffic
from benchmarks.streams.topic import MONTHLY_CALLS
from fleetmeter_streams.decode import decode

ROUNDS = 5


def main():
    calls = next(traffic.call_tables(MONTHLY_CALLS, rows_max=100_000))
    records = list(map(b"".join, batched(traffic.event_lines(calls), 100, strict=False)))
    text = b"".join(records)
    used = [field for field in calls.schema if calls[field.name].null_count < len(calls)]
    schema = pa.schema([("type", pa.string()), *used])
    strict = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    with tempfile.NamedTemporaryFile() as file, duckdb.connect(config={"threads": 1}) as database:
        file.write(text)
        file.flush()
        shape = database.from_arrow(schema.empty_table())
        columns = dict(zip(shape.columns, map(str, shape.types), strict=True))
        readers = {
            "msgspec and gather.py": lambda: decode(records),
            "pyarrow.json": lambda: pyarrow.json.read_json(
                pa.BufferReader(text), pyarrow.json.ReadOptions(use_threads=False), strict
            ),
            "DuckDB": lambda: database.read_json(file.name, columns=columns).to_arrow_table(),
        }
        seconds = {name: [] for name in readers}
        for name, read in [*readers.items()] * ROUNDS:
            began_s = time.process_time()
            read()
            seconds[name].append(time.process_time() - began_s)
    for name, runs in seconds.items():
        print(f"{name:24} {statistics.median(runs) / len(calls) * 1e6:.1f}")


if __name__ == "__main__":
    main()
