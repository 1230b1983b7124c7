"""The job that the peers do: decode, price, sum each minute of a model on a node, and write the minutes as Parquet.

It is as lean as it can be. Unlike Fleetmeter, a peer checks no field, stores no call, keeps no histogram and
deduplicates nothing.
"""

import json
import sys
import time
from datetime import datetime

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

TASK = json.loads(sys.argv[1])
SUMS = ("calls", "input_tokens", "output_tokens", "cost_picos", "queued_ms", "decode_tps")


class Call(msgspec.Struct, tag="call", gc=False):
    node: str
    model: str
    sent_at: datetime
    ended_at: datetime
    input_tokens: int
    cached_tokens: int
    output_tokens: int


class Timing(msgspec.Struct, tag="timing", gc=False):
    queued_ms: float
    decode_tps: float


decode_lines = msgspec.json.Decoder(Call | Timing).decode_lines
_RATES = TASK["picos_per_unit"]


def priced_calls(record):
    """For each call of a record: its key, its end, and what it adds to each of SUMS."""
    events = decode_lines(record)
    calls = []
    for call, timing in zip(events[::2], events[1::2], strict=True):
        per_microsecond, per_input, per_cached, per_output = _RATES[call.model]
        cost = (
            round((call.ended_at - call.sent_at).total_seconds() * 1e6) * per_microsecond
            + (call.input_tokens - call.cached_tokens) * per_input
            + call.cached_tokens * per_cached
            + call.output_tokens * per_output
        )
        sums = (1, call.input_tokens, call.output_tokens, cost, timing.queued_ms, timing.decode_tps)
        calls.append((f"{call.node}/{call.model}", call.ended_at, sums))
    return calls


def add(left, right):
    return [
        left[0] + right[0],
        left[1] + right[1],
        left[2] + right[2],
        left[3] + right[3],
        left[4] + right[4],
        left[5] + right[5],
    ]


def nothing():
    return [0, 0, 0, 0, 0.0, 0.0]


def fold_plainly(minutes, call):
    """With a dict in place of the framework's windows and state."""
    key, ended_at, sums = call
    window = (key, int(ended_at.timestamp()) // 60)
    minutes[window] = add(minutes[window], sums) if window in minutes else sums


def finish(minutes, started_cpu_s):
    """Write the minutes, given as (key, minute, sums), and print the CPU time and the totals."""
    columns = zip(*((key, minute, *sums) for key, minute, sums in minutes), strict=True)
    pq.write_table(pa.table(dict(zip(("key", "minute", *SUMS), columns, strict=True))), TASK["output"])
    cpu_s = time.process_time() - started_cpu_s
    written = pq.read_table(TASK["output"])
    totals = [len(written), *(sum(written[name].to_pylist()) for name in SUMS[:4])]
    print(json.dumps({"cpu_s": cpu_s, "totals": totals}))
