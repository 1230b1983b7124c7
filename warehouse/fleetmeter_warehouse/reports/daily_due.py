"""What calls are due at, day by day, from the rollups. Each day goes by the terms at its end."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from fleetmeter_core.events.finance import Payer, Terms
from fleetmeter_core.events.traffic import LOCAL_PROVIDER
from fleetmeter_core.price_book import Scope, from_picos
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.columns import flags, group_rows
from fleetmeter_warehouse.reports.file_groups import added_up
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.statements.node_days import node_costs
from fleetmeter_warehouse.reports.statements.statement import closed_months, terms_of


def daily_due(reader: Reader, month: str) -> Iterator[tuple[date, Payer, Decimal]]:
    """With markups and without adjustments. A payer may have several amounts in a day."""
    snapshot, book = reader.snapshot, terms_of(reader.snapshot, month)
    zone, idle = snapshot.billing.zone, (closed_months(snapshot).get(month) or snapshot.billing).idle

    @cache
    def terms_if_local(day: date, payer: Payer, node: str | None) -> Terms:
        scope = Scope(payer.provider or "", payer.model or "", payer.tenant, node)
        return book.of_calls(scope, to_microseconds(datetime.combine(day, time.max, zone)), local=True)

    charged, keys = [], [*Payer._fields, *["node"] * book.prices_by_node]
    for row in totals(reader, Selection(book.period), keys, "day", ["cost"]).to_pylist():
        day, payer = row["bucket"].astimezone(zone).date(), Payer(row["tenant"], row["provider"], row["model"])
        charged.append((day, payer, terms_if_local(day, payer, row.get("node")), row["cost"]))

    # Reading the split of GPU time is the slow part, and is of no use where all calls go by price.
    on_gpus = set()
    if any(terms.basis == "gpu_cost" for _, _, terms, _ in charged):
        for row in _gpu_costs(reader, book.period, keys, with_idle=idle == "share"):
            day, payer = row["day"], Payer(row["tenant"], row["provider"], row["model"])
            on_gpus.add(payer)
            if (terms := terms_if_local(day, payer, row.get("node"))).basis == "gpu_cost":
                yield day, payer, _marked_up(from_picos(round(row["picos"])), terms)
    for day, payer, terms, cost in charged:
        if terms.basis != "gpu_cost" or not (payer in on_gpus or payer.provider == LOCAL_PROVIDER):
            yield day, payer, _marked_up(cost, terms)


def _gpu_costs(reader: Reader, period: TimeRange, keys: Sequence[str], *, with_idle: bool) -> list[dict[str, Any]]:
    """`picos` by day and keys. A month has too many shares to take one by one, and floats are exact enough."""
    if not len(rows := node_costs(reader, period)):
        return []
    picos, time_us = (rows[name].cast(pa.float64()).to_numpy() for name in ("picos", "gpu_microseconds"))
    busy = flags(rows["tenant"].is_valid())
    if with_idle:
        node_day = group_rows(rows["day"], rows["node"]).of_row
        idle_per_us = np.bincount(node_day, picos * ~busy) / np.maximum(np.bincount(node_day, time_us * busy), 1)
        picos = picos + time_us * idle_per_us[node_day]
    shares = rows.select(["day", *keys]).append_column("picos", pa.array(picos)).filter(busy)
    return list(added_up([shares], ["picos"]).to_pylist())


def _marked_up(amount: Decimal, terms: Terms) -> Decimal:
    return amount * (1 + terms.markup_percent / 100)
