"""A quarter hour of one node, shared among one file's local calls as if there were no others.

Every zone's midnight falls on a quarter hour, so these rows depend on no setting. A row with no tenant marks each
quarter hour that the file touches. Where two marks meet, `gpu_cost` goes back to the calls.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.traffic import UNSERVED_OUTCOMES
from fleetmeter_warehouse.columns import MINUTE_US, Integers, duration_microseconds, flags, group_rows, integers
from fleetmeter_warehouse.schema import TIME, Kind, column

QUARTER_US = 15 * MINUTE_US
PAYER = ("tenant", "provider", "model")

SCHEMA = pa.schema(
    [
        column("starts_at", TIME, "The start of the quarter hour"),
        *((name, pa.string()) for name in ("node", *PAYER)),
        column("picoseconds", pa.int64(), "The share of the node's time. On a mark it is 0, or null if none is given"),
    ]
)

# Calls that last for days would make far more rows than there are calls. Their file gets marks alone.
_PIECES_MAX = 2_000_000
_PICOSECONDS_PER_US = 1_000_000


def summarize(calls: pa.Table) -> pa.Table:
    served = ~flags(pc.is_in(calls["outcome"], pa.array(UNSERVED_OUTCOMES)))
    ran = np.flatnonzero(flags(pc.equal(calls["locality"], "local")) & served & (duration_microseconds(calls) > 0))
    nodes = group_rows(calls["node"]).of_row[ran]
    sent_us, ended_us = integers(calls["sent_at"])[ran], integers(calls["ended_at"])[ran]
    if int((ended_us - sent_us).sum()) // QUARTER_US > _PIECES_MAX:
        return _marks_alone(calls.take(ran))
    call, quarter_us = _quarters(sent_us, ended_us)
    slots = group_rows(nodes[call], quarter_us)
    from_us, to_us = (np.clip(times[call] - quarter_us, 0, QUARTER_US) for times in (sent_us, ended_us))
    pieces = _shares(slots.of_row * QUARTER_US + from_us, slots.of_row * QUARTER_US + to_us)
    payers = group_rows(*(calls[name] for name in PAYER)).of_row[ran[call]]
    of_piece, first = group_rows(slots.of_row * len(calls) + payers)
    picoseconds = np.zeros(len(first), np.int64)
    np.add.at(picoseconds, of_piece, pieces)
    marks = _marks(quarter_us[slots.first_rows], calls["node"].take(ran[call[slots.first_rows]]), 0)
    names = calls.select(["node", *PAYER]).take(ran[call[first]])
    return pa.concat_tables([marks, pa.table([quarter_us[first], *names.columns, picoseconds], schema=SCHEMA)])


def _quarters(from_us: Integers, to_us: Integers) -> tuple[Integers, Integers]:
    """A row for each quarter hour of each span: the span's number, and the quarter hour's start."""
    first = from_us // QUARTER_US
    counts = (to_us - 1) // QUARTER_US - first + 1
    span = np.repeat(np.arange(len(counts)), counts)
    return span, (np.arange(len(span)) + (first - np.cumsum(counts) + counts)[span]) * QUARTER_US


def _shares(from_us: Integers, to_us: Integers) -> Integers:
    """Each span's picoseconds when every instant is split equally, to the same digit as `gpu_cost` splits them."""
    edges = np.concatenate([from_us, to_us])
    order = np.argsort(edges)
    running = np.cumsum(np.where(order < len(from_us), 1, -1))[:-1]
    gained = np.diff(edges[order]) * (running > 0) * _PICOSECONDS_PER_US // np.maximum(running, 1)
    # This sum may wrap around, which leaves the differences right.
    earned = np.zeros(len(edges), np.int64)
    earned[order[1:]] = np.cumsum(gained)
    return earned[len(from_us) :] - earned[: len(from_us)]


def _marks_alone(calls: pa.Table) -> pa.Table:
    spans = calls.group_by("node", use_threads=False).aggregate([("sent_at", "min"), ("ended_at", "max")])
    span, quarter_us = _quarters(integers(spans["sent_at_min"]), integers(spans["ended_at_max"]))
    return _marks(quarter_us, spans["node"].take(span), None)


def _marks(quarter_us: Integers, nodes: pa.ChunkedArray, picoseconds: int | None) -> pa.Table:
    nobody = [pa.nulls(len(nodes), pa.string())] * len(PAYER)
    return pa.table(
        [quarter_us, nodes, *nobody, pa.repeat(pa.scalar(picoseconds, pa.int64()), len(nodes))], schema=SCHEMA
    )


KIND = Kind(
    "gpu_share", SCHEMA, "starts_at", is_summary=True, summarize=summarize, dictionary_columns=tuple(SCHEMA.names[:5])
)
