"""The price list, and the calls that prices bear on."""

from collections.abc import Iterator, Set
from datetime import datetime
from itertools import product
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.prices import RATES, TOKEN_RATES, Price
from fleetmeter_core.history import periods
from fleetmeter_core.price_book import PriceBook, Scope
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.schema import MONEY, TIME

_LIST_SCHEMA = pa.schema(
    {
        **dict.fromkeys(Scope._fields, pa.string()),
        "valid_from": TIME,
        "valid_until": TIME,
        "above_input_tokens": pa.int64(),
        **dict.fromkeys(RATES, MONEY),
        "context_window": pa.int64(),
        "capabilities": pa.string(),
        "set_at": TIME,
    }
)


def price_list(book: PriceBook, *, at: datetime | None) -> pa.Table:
    """The prices that hold at a time, or all that stand. Each tier is a row, as `prices import` takes them."""
    rows: list[dict[str, Any]] = []
    for scope in sorted(book.histories, key=lambda scope: [name or "" for name in scope]):
        for price, until in periods(book.histories[scope]):
            if at is None or price is book.record_at(scope, at):
                rows += _list_rows(price, until)
    return pa.Table.from_pylist(rows, _LIST_SCHEMA)


def _list_rows(price: Price, until: datetime | None) -> Iterator[dict[str, Any]]:
    shared = {name: getattr(price, name) for name in (*Scope._fields, "valid_from", "set_at")} | {"valid_until": until}
    own = {name: getattr(price, name) for name in (*RATES, "context_window")}
    yield shared | own | {"capabilities": ",".join(price.capabilities) or None}
    for tier in price.tiers:
        yield shared | {name: getattr(tier, name) for name in ("above_input_tokens", *TOKEN_RATES)}


def first_unpriced_days(reader: Reader) -> dict[Scope, datetime]:
    """For each model with calls that have no cost, the start of the first one's day in the billing zone."""
    days: dict[Scope, datetime] = {}
    for row in _daily(reader, ["provider", "model"], "unpriced_calls", None):
        days.setdefault(Scope(row["provider"], row["model"]), row["bucket"])
    return dict(sorted(days.items()))


def calls_before(reader: Reader, scopes: Set[Scope], until: datetime) -> tuple[int, datetime | None]:
    """How many calls in these scopes ended before `until`, and the start of the first one's day."""
    by = [name for name in Scope._fields if any(getattr(scope, name) for scope in scopes)]
    rows = [
        row
        for row in _daily(reader, by, "calls", until)
        if any(
            Scope(row["provider"], row["model"], tenant, node) in scopes
            for tenant, node in product((row.get("tenant"), None), (row.get("node"), None))
        )
    ]
    return sum(row["calls"] for row in rows), rows[0]["bucket"] if rows else None


def _daily(reader: Reader, by: list[str], count: str, until: datetime | None) -> list[dict[str, Any]]:
    """The days and groups that have any such calls, oldest first."""
    selection = Selection(TimeRange(None, until, reader.snapshot.billing.zone))
    rows = totals(reader, selection, by, "day", [count])
    return list(rows.filter(pc.greater(rows[count], 0)).sort_by("bucket").to_pylist())
