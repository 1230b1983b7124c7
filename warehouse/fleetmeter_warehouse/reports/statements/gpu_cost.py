"""The `gpu_cost` view over a range, with idle time shared out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby
from typing import Any

import pyarrow as pa

from fleetmeter_core.events.finance import Payer
from fleetmeter_core.price_book import MILLION, from_picos
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.cents import in_proportion, scaled
from fleetmeter_warehouse.reports.statements.node_days import rows_by_day
from fleetmeter_warehouse.schema import MONEY

DIMENSIONS = ("day", "node", "tenant", "model")
DEFAULT_BY = "node"
IDLE = Payer()
SECONDS = pa.decimal128(38, 6)

_KEYS = ("day", "node", *Payer._fields)
_MEASURES = [
    ("gpu_seconds", SECONDS),
    ("idle_gpu_seconds", SECONDS),
    ("utilization", pa.float64()),
    ("busy_cost", MONEY),
    ("idle_cost", MONEY),
    ("cost", MONEY),
    ("tokens", pa.int64()),
    ("cost_per_million_tokens", MONEY),
]


@dataclass
class NodeShare:
    """A payer's own time on a node and its part of the idle time. Idle keeps what no user of the node can carry."""

    day: date | None
    node: str
    payer: Payer
    microseconds: int
    picos: int
    idle_microseconds: int
    idle_picos: int


def node_shares(reader: Reader, period: TimeRange, *, daily: bool = False) -> Iterator[NodeShare]:
    """Each node's idle time goes to those who used that node in the range, or that day, by their GPU-seconds."""
    for (day, node), rows in groupby(_rows(reader, "node_shares", period, daily), key=lambda row: row[:2]):
        used = {Payer(*row[2:5]): row[5:] for row in rows}
        weights = {payer: time for payer, (time, _) in used.items() if time and payer != IDLE} or {IDLE: 1}
        times, costs = (in_proportion(total, weights) for total in used[IDLE])
        for payer, (time, picos) in used.items():
            yield NodeShare(day, node, payer, time, picos, times.get(payer, 0), costs.get(payer, 0))


def gpu_cost(reader: Reader, period: TimeRange, by: Sequence[str]) -> pa.Table:
    """Utilisation, and the cost of a million tokens with idle time included."""
    keys = [name for key in by for name in (("provider", "model") if key == "model" else (key,))]
    tokens = {row[:5]: row[5] for row in _rows(reader, "node_tokens", period, "day" in by)}
    groups: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for share in node_shares(reader, period, daily="day" in by):
        if share.payer != IDLE or share.idle_microseconds:
            named = {"day": share.day, "node": share.node, **share.payer._asdict()}
            sums = groups[tuple(named[key] for key in keys)]
            sums.update(idle_us=share.idle_microseconds, idle_picos=share.idle_picos)
            if share.payer != IDLE:
                used = tokens.get((share.day, share.node, *share.payer), 0)
                sums.update(busy_us=share.microseconds, busy_picos=share.picos, tokens=used)
    schema = pa.schema([*((key, pa.date32() if key == "day" else pa.string()) for key in keys), *_MEASURES])
    rows = [dict(zip(schema.names, (*key, *_measures(sums)), strict=True)) for key, sums in groups.items()]
    table = pa.Table.from_pylist(rows, schema)
    return table.sort_by([(key, "ascending") for key in keys]) if keys else table


def _rows(reader: Reader, query: str, period: TimeRange, daily: bool) -> list[tuple[Any, ...]]:
    """In order: the day if `daily`, the node and the payer, and then the query's sums."""
    if not (parts := list(rows_by_day(reader, query, period))):
        return []
    summed = parts[0].column_names[len(_KEYS) :]
    keys = _KEYS if daily else _KEYS[1:]
    rows = added_up([part.select([*keys, *summed]) for part in parts], summed).sort_by(
        [(key, "ascending") for key in keys]
    )
    columns = [rows[key].to_pylist() if key in keys else [None] * len(rows) for key in _KEYS]
    return list(zip(*columns, *(map(int, rows[name].to_pylist()) for name in summed), strict=True))


def _measures(sums: Counter[str]) -> tuple[Any, ...]:
    time_us, picos, tokens = sums["busy_us"] + sums["idle_us"], sums["busy_picos"] + sums["idle_picos"], sums["tokens"]
    return (
        scaled(sums["busy_us"], 6),
        scaled(sums["idle_us"], 6),
        sums["busy_us"] / time_us if time_us else None,
        from_picos(sums["busy_picos"]),
        from_picos(sums["idle_picos"]),
        from_picos(picos),
        tokens,
        from_picos((picos * MILLION + tokens // 2) // tokens) if tokens else None,
    )
