"""The `gpu_cost` view over a range, with idle time shared out."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import REPORTED
from fleetmeter_core.events.finance import Payer
from fleetmeter_core.price_book import MILLION
from fleetmeter_warehouse.columns import flags, group_rows
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.gpu_readings import Readings, node_readings
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.selection import Selection, parse_by
from fleetmeter_warehouse.reports.statements.cents import nearest
from fleetmeter_warehouse.reports.statements.node_days import fetch_split, node_shares
from fleetmeter_warehouse.reports.statements.tables import WHOLE, in_smallest_units, label_names, whole_rows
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
    shares = node_shares(reader, period, [dimension_sql(name, reader.snapshot) for name in labels], daily=daily)
    shares = shares.rename_columns(dict(zip(label_names(labels), labels, strict=True)))
    is_busy = flags(shares["tenant"].is_valid())
    kept = filters.passes(shares) & (is_busy | flags(pc.greater(shares["idle_microseconds"], 0)))
    shares, is_busy = shares.filter(kept), is_busy[kept]
    columns = {key: shares[key] for key in keys} | {name: shares[name] for name in ("idle_microseconds", "idle_picos")}
    for name in ("microseconds", "picos", "tokens"):
        columns[f"busy_{name}"] = pc.if_else(is_busy, shares[name], pa.scalar(0, WHOLE))
    columns |= _shares_of_readings(shares, columns, node_readings(reader, period, daily=daily))
    summed = added_up([pa.table(columns)], list(columns)[len(keys) :]).slice(0, len(shares))
    reader.check_size(len(summed))
    rows = [(*_measures(sums), *_readings(sums)) for sums in reader.until_stopped(whole_rows(summed))]
    measures = zip(*rows, strict=True) if rows else [()] * len(_MEASURES)
    figures = {name: in_smallest_units(it, type_) for (name, type_), it in zip(_MEASURES, measures, strict=True)}
    table = pa.table({key: summed[key] for key in keys} | figures)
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


def _shares_of_readings(
    shares: pa.Table, sums: Mapping[str, pa.ChunkedArray], readings: Mapping[tuple[date | None, str], Readings]
) -> dict[str, pa.Array]:
    """A node's readings are shared as its cost is. A figure that no card gave is null."""
    if not (readings and len(shares)):
        return {}
    of_row, firsts = group_rows(shares["day"], shares["node"])
    nodes = shares.select(["day", "node"]).take(firsts).to_pylist()
    found = (readings.get((node["day"], node["node"]), Readings(None, None, 0, None)) for node in nodes)
    kwh, utilization, sampled_s, unmetered_s = np.array(list(map(astuple, found)), float)[of_row].T
    idle_us, busy_us, tokens, node_us = (
        column.cast(pa.float64()).to_numpy()
        for column in (sums["idle_microseconds"], sums["busy_microseconds"], shares["tokens"], shares["node_us"])
    )
    part, is_sampled = (idle_us + busy_us) / np.maximum(node_us, 1), ~np.isnan(utilization)
    figures = {
        "kwh": part * kwh,
        "tokens_with_kwh": np.where(np.isnan(kwh), np.nan, tokens),
        "sampled_s": np.where(is_sampled, part * sampled_s, np.nan),
        "working_s": part * sampled_s * utilization,
        "unmetered_s": np.where(is_sampled, part * unmetered_s, np.nan),
        "unmetered_unknown": (is_sampled & np.isnan(unmetered_s)) * 1.0,
    }
    return {name: pa.array(values, from_pandas=True) for name, values in figures.items()}


def _readings(sums: Mapping[str, float]) -> tuple[float | None, ...]:
    values = (
        sums["working_s"] / sums["sampled_s"] if sums.get("sampled_s") else None,
        None if sums.get("unmetered_unknown") else sums.get("unmetered_s"),
        sums.get("kwh"),
        sums["kwh"] * MILLION / sums["tokens_with_kwh"] if sums.get("tokens_with_kwh") else None,
    )
    return tuple(value and round(value, 6) for value in values)


def _measures(sums: Mapping[str, int]) -> tuple[float | None, ...]:
    """Seconds are in microseconds, and money is in picos."""
    busy_us, idle_us, tokens = sums["busy_microseconds"], sums["idle_microseconds"], sums["busy_tokens"]
    picos = sums["busy_picos"] + sums["idle_picos"]
    utilization = busy_us / (busy_us + idle_us) if busy_us + idle_us else None
    per_million = nearest(picos * MILLION, tokens) if tokens else None
    return busy_us, idle_us, utilization, sums["busy_picos"], sums["idle_picos"], picos, tokens, per_million
