"""The `gpu_cost` view over a range, with idle time shared out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from fleetmeter_core.dimensions import REPORTED
from fleetmeter_core.events.finance import Payer
from fleetmeter_core.price_book import MILLION, from_picos
from fleetmeter_warehouse.reports.gpu_readings import Readings, node_readings
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.selection import Selection, parse_by
from fleetmeter_warehouse.reports.statements.cents import scaled
from fleetmeter_warehouse.reports.statements.node_days import fetch_split, node_shares
from fleetmeter_warehouse.reports.statements.tables import label_names, whole_rows
from fleetmeter_warehouse.reports.whole_days import check_ends
from fleetmeter_warehouse.schema import MONEY
from fleetmeter_warehouse.sql import dimension_sql, label_parts

GROUPS = ("day", *REPORTED)
SECONDS = pa.decimal128(38, 6)

# The columns that come from the cards' own readings.
READINGS = ("measured_utilization", "unmetered_gpu_seconds", "kwh", "kwh_per_million_tokens")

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
    *((name, pa.float64()) for name in READINGS),
]


def gpu_cost_report(reader: Reader, selection: Selection, by: str | None) -> pa.Table:
    """`by` is as a user gives it."""
    return gpu_cost(reader, selection, parse_by("node" if by is None else by, GROUPS))


def gpu_work_report(reader: Reader, selection: Selection, by: str | None) -> pa.Table:
    return gpu_work(reader, selection, parse_by("node,model,tenant" if by is None else by, GROUPS))


def gpu_cost(reader: Reader, selection: Selection, by: Sequence[str]) -> pa.Table:
    """Utilisation, and the cost of a million tokens with idle time included.

    Filters choose among the shares, so a user's cost is the same whether or not others are shown.
    """
    keys = _keys(by)
    period, daily, filters = selection.period, "day" in by, selection.filters
    labels = sorted({*keys, *filters.columns}.difference(_KEYS))
    groups: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    measured: dict[tuple[Any, ...], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    shares = node_shares(reader, period, [dimension_sql(name, reader.snapshot) for name in labels], daily=daily)
    shares = shares.rename_columns(dict(zip(label_names(labels), labels, strict=True)))
    readings = node_readings(reader, period, daily=daily)
    for share in reader.until_stopped(whole_rows(shares.filter(filters.passes(shares)))):
        if (is_busy := share["tenant"] is not None) or share["idle_microseconds"]:
            sums = groups[group := tuple(share[key] for key in keys)]
            sums.update(idle_us=share["idle_microseconds"], idle_picos=share["idle_picos"])
            if is_busy:
                sums.update(busy_us=share["microseconds"], busy_picos=share["picos"], tokens=share["tokens"])
            if (node := (share["day"], share["node"])) in readings:
                own_us = share["idle_microseconds"] + share["microseconds"] * is_busy
                _add_readings(measured[group], readings[node], own_us / max(share["node_us"], 1), share["tokens"])
    schema = pa.schema([*((key, pa.date32() if key == "day" else pa.string()) for key in keys), *_MEASURES])
    values = ((*key, *_measures(sums), *_readings(measured.get(key, {}))) for key, sums in groups.items())
    rows = [dict(zip(schema.names, row, strict=True)) for row in values]
    table = pa.Table.from_pylist(rows, schema)
    return table.sort_by([(key, "ascending") for key in keys]) if keys else table


def gpu_work(reader: Reader, selection: Selection, by: Sequence[str]) -> pa.Table:
    """Why each group's GPU-seconds are what they are: its kinds of work, and the rates that were fitted."""
    check_ends(reader.snapshot, selection.period)
    keys, (filters, parameters) = _keys(by), selection.filters.sql(reader.snapshot)
    parts = {"labels": label_parts([dimension_sql(key, reader.snapshot) for key in keys])["labels"], "filters": filters}
    rows = fetch_split(reader, template("statements/gpu_work"), selection.period, parts, parameters)
    reader.check_size(len(rows))
    return rows.rename_columns([*keys, *rows.column_names[len(keys) :]])


def _keys(by: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for key in by for name in (("provider", "model") if key == "model" else (key,))))


def _add_readings(sums: dict[str, float], readings: Readings, part: float, tokens: int) -> None:
    """A node's readings are shared as its cost is. A figure that no card gave gets no entry."""
    if readings.kwh is not None:
        sums["kwh"] += part * readings.kwh
        sums["tokens"] += tokens
    if readings.utilization is not None:
        sums["sampled_s"] += part * readings.sampled_gpu_seconds
        sums["working_s"] += part * readings.sampled_gpu_seconds * readings.utilization
        if readings.unmetered_gpu_seconds is not None:
            sums["unmetered_s"] += part * readings.unmetered_gpu_seconds
        else:
            sums["unmetered_unknown"] = True


def _readings(sums: Mapping[str, float]) -> tuple[float | None, ...]:
    values = (
        sums["working_s"] / sums["sampled_s"] if sums.get("sampled_s") else None,
        None if sums.get("unmetered_unknown") else sums.get("unmetered_s"),
        sums.get("kwh"),
        sums["kwh"] * MILLION / sums["tokens"] if sums.get("tokens") else None,
    )
    return tuple(value and round(value, 6) for value in values)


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
