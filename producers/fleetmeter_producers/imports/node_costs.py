"""A file of what nodes cost: a sheet of rates, or a cloud's bill in FOCUS."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from typing import Any

from fleetmeter_core.node_costs import Charge
from fleetmeter_core.text import spelling
from fleetmeter_core.times import time_zone
from fleetmeter_producers.imports.fields import LINE, Field, FieldReader, Layout, expected_names
from fleetmeter_producers.imports.source import Source, Table
from fleetmeter_producers.imports.tables import open_table

RATE_ROWS_MAX = 10_000
BILL_ROWS_MAX = 5_000_000
# A resource with this tag is a node, by that name, even if it has served no call.
NODE_TAG = "fleetmeter-node"

_JSON_LENGTH_MAX = 65_536
_SHEET_FIELDS = {
    "node": Field("text", required=True, aliases=("node name", "host", "hostname")),
    "gpus": Field("fraction", aliases=("gpu count", "number of gpus")),
    "per_gpu_hour": Field("money", aliases=("cost per gpu hour", "price per gpu hour", "rate per gpu hour")),
    "per_node_hour": Field("money", aliases=("cost per node hour", "price per node hour")),
    "per_month": Field("money", aliases=("cost per month", "price per month", "monthly cost")),
    "purchase_price": Field("money"),
    "lifetime": Field("text"),
    "lifetime_months": Field("whole"),
    "valid_from": Field("time", required=True, aliases=("from", "since", "start", "start date", "effective from")),
    "valid_until": Field("time", aliases=("until",)),
    "currency": Field("keyword"),
}
COSTS = ("per_gpu_hour", "per_node_hour", "per_month", "purchase_price")
_FOCUS_FIELDS = {
    "charge_period_start": Field("time", required=True),
    "charge_period_end": Field("time", required=True),
    # With commitments spread over the use that they paid for, which BilledCost has as one purchase.
    "effective_cost": Field("money", aliases=("billed_cost",), required=True),
    "billing_currency": Field("keyword", required=True),
    "charge_category": Field("keyword"),
    "charge_class": Field("keyword"),
    "resource_id": Field("text", length_max=_JSON_LENGTH_MAX),
    "resource_name": Field("text"),
    "resource_tags": Field("text", aliases=("tags",), length_max=_JSON_LENGTH_MAX),
    "sku_price_details": Field("text", length_max=_JSON_LENGTH_MAX),
    "node": Field("text"),
    "gpus": Field("fraction"),
}


def open_node_costs(source: Source, layout: Layout) -> RateSheet | CloudBill:
    table = open_table(source, expected_names(_SHEET_FIELDS | _FOCUS_FIELDS, layout))
    is_focus = spelling("ChargePeriodStart") in map(spelling, table.header)
    return (CloudBill if is_focus else RateSheet)(source, layout, table)


class RateSheet:
    def __init__(self, source: Source, layout: Layout, table: Table) -> None:
        self._reader = FieldReader(source, _SHEET_FIELDS, layout, table)
        if not set(COSTS) & set(self._reader.names):
            self._reader.require(COSTS)
        self.unread_columns = self._reader.unread_columns

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each without its empty cells."""
        for row in self._reader.rows(RATE_ROWS_MAX):
            yield {name: Decimal(cell) if name in COSTS else cell for name, cell in row.items() if cell is not None}


@dataclass
class NodeCharges:
    charges: dict[str, list[Charge]] = field(default_factory=lambda: defaultdict(list))
    # Where the bill says.
    gpus: dict[str, float] = field(default_factory=dict)
    # What the rest of the bill comes to, in its own currency: resources that are no node, and charges that are no use.
    other_resources: dict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))
    other_charges: dict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))
    currency: str = ""


class CloudBill:
    def __init__(self, source: Source, layout: Layout, table: Table) -> None:
        self._source = source
        # FOCUS has all times in UTC.
        layout = replace(layout, conventions=replace(layout.conventions, zone=time_zone("UTC")))
        self._reader = FieldReader(source, _FOCUS_FIELDS, layout, table)
        if not {"resource_id", "resource_name", "resource_tags", "node"} & set(self._reader.names):
            self._reader.require(["node"])

    def charges(self, nodes: Set[str], exchange: Callable[[str, datetime], Fraction]) -> NodeCharges:
        """`exchange` gives a currency's worth in the books' own."""
        found, node_of, gpus_in = NodeCharges(), cache(partial(_node_of, frozenset(nodes))), cache(_gpu_count)
        for cells in self._reader.rows(BILL_ROWS_MAX):
            # Some clouds write a null as a word.
            row = {name: cell for name, cell in cells.items() if cell not in (None, "NULL", "null")}
            since, until, amount = row["charge_period_start"], row["charge_period_end"], Decimal(row["effective_cost"])
            found.currency, kind = (
                cells["billing_currency"].upper(),
                row.get("charge_class", row.get("charge_category")),
            )
            resource_id, resource_name = row.get("resource_id"), row.get("resource_name")
            node = row.get("node") or node_of(resource_id, resource_name, row.get("resource_tags"))
            if node is None:
                found.other_resources[resource_name or resource_id or "no resource"] += amount
            elif kind not in (None, "usage"):
                found.other_charges[kind] += amount
            elif since >= until:
                raise self._source.refusal(f"line {row[LINE]}: its period does not end after it starts.")
            else:
                found.charges[node].append(Charge(since, until, Fraction(amount) * exchange(found.currency, since)))
                if gpus := row.get("gpus") or gpus_in(row.get("sku_price_details")):
                    found.gpus[node] = gpus
        return found


def _node_of(nodes: Set[str], resource_id: str | None, resource_name: str | None, tags: str | None) -> str | None:
    # AWS puts `user:` before the names of its customers' tags.
    by_name = {spelling(name.removeprefix("user:")): str(value) for name, value in _members(tags).items()}
    names = (resource_name, by_name.get("name"), resource_id, (resource_id or "").rpartition("/")[2])
    return by_name.get(spelling(NODE_TAG)) or next((name for name in names if name in nodes), None)


def _gpu_count(details: str | None) -> float | None:
    count = _members(details).get("GpuCount")
    return count if isinstance(count, int | float) else None


def _members(text: str | None) -> dict[str, Any]:
    try:
        members = json.loads(text or "{}")
    except ValueError, RecursionError:
        return {}
    return members if isinstance(members, dict) else {}
