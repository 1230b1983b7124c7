"""The price list, and the calls that prices bear on."""

from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any

import pyarrow as pa

from fleetmeter_core.control.prices import RATES, TOKEN_RATES, Price
from fleetmeter_core.pricing import PriceBook, Scope
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.schema import MONEY, TIME
from fleetmeter_warehouse.sql import render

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
        history = book.histories[scope]
        for price, until in zip(history, [*(later.valid_from for later in history[1:]), None], strict=True):
            if at is None or price is book.record_at(scope, at):
                rows += _list_rows(price, until)
    return pa.Table.from_pylist(rows, _LIST_SCHEMA)


def _list_rows(price: Price, until: datetime | None) -> Iterator[dict[str, Any]]:
    shared = {name: getattr(price, name) for name in (*Scope._fields, "valid_from", "set_at")} | {"valid_until": until}
    own = {name: getattr(price, name) for name in (*RATES, "context_window")}
    yield shared | own | {"capabilities": ",".join(price.capabilities) or None}
    for tier in price.tiers:
        yield shared | {name: getattr(tier, name) for name in ("above_input_tokens", *TOKEN_RATES)}


def models_called(reader: Reader) -> dict[Scope, datetime | None]:
    """Each model that has calls, and when its first call without a cost ended, if it has one."""
    rows = reader.query(render(template("models_called"), reader.snapshot)).to_pylist()
    return {Scope(row["provider"], row["model"]): row["first_unpriced_at"] for row in rows}


def calls_before(reader: Reader, scopes: Collection[Scope], until: datetime) -> tuple[int, datetime | None]:
    """How many calls in these scopes ended before `until`, and when the first did."""
    table = pa.Table.from_pylist([s._asdict() for s in scopes], pa.schema(dict.fromkeys(Scope._fields, pa.string())))
    query = render(template("calls_in_scopes"), reader.snapshot, None, until)
    [row] = reader.query(query, {"until": until}, scopes=table).to_pylist()
    return row["calls"], row["first_at"]
