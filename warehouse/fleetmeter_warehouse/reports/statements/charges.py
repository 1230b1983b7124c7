"""A month's calls, added up by the rates that they were charged at."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fleetmeter_core.events.finance import Rate
from fleetmeter_core.price_book import PriceBook, Scope, rates_for
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.reports.file_groups import added_up, file_groups
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.rollups import TOKENS
from fleetmeter_warehouse.sql import floor_among, label_parts, render

SUMMED = ("calls", "unpriced_calls", *TOKENS, "microseconds")
METERS = ("seconds", "input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")
# In the order of the meters and of the rates.
_QUANTITIES = ("microseconds", "plain_input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")


def charge_rows(reader: Reader, period: TimeRange, labels: Sequence[str]) -> list[dict[str, Any]]:
    """The rows of `charges.sql`, each with `metered`: its quantities by rate. `labels` are SQL."""
    assert period.since and period.until
    book = reader.snapshot.price_book
    prices = [price for history in book.histories.values() for price in history if price.valid_from < period.until]
    starts = {period.since, *(price.valid_from for price in prices if price.valid_from > period.since)}
    lengths = sorted({0, *(tier.above_input_tokens + 1 for price in prices for tier in price.tiers)})
    keys = {
        "node": "node" if any(price.node for price in prices) else "NULL",
        "epoch": floor_among("epoch_us(ended_at)", sorted(map(to_microseconds, starts))),
        "labels": label_parts(labels)["labels"],
        "tier": floor_among("input_tokens", lengths),
    }
    return [row | {"metered": dict(_metered(book, row))} for row in _sums(reader, period, keys)]


def _metered(book: PriceBook, row: Mapping[str, Any]) -> Iterator[tuple[Rate, int]]:
    if not row["charged"]:
        return
    scope, at = Scope(row["provider"], row["model"], row["tenant"], row["priced_node"]), from_microseconds(row["epoch"])
    price = book.price_at(scope, at)
    listed = book.price_at(scope._replace(tenant=None), at) or price
    rates, list_rates = (rates_for(it, row["tier"]) if it else [0] * len(METERS) for it in (price, listed))
    for meter, picos, list_picos, quantity in zip(METERS, rates, list_rates, _QUANTITIES, strict=True):
        if picos or meter != "seconds":
            valid_from = price.valid_from if price else None
            yield Rate(meter, picos, valid_from, None if list_picos == picos else list_picos), row[quantity]


def _sums(reader: Reader, period: TimeRange, keys: Mapping[str, str]) -> list[dict[str, Any]]:
    parts = []
    for group in file_groups(reader.snapshot, period):
        sql = render(template("statements/charges"), reader.snapshot, call=group.calls, in_range=group.in_range, **keys)
        parts.append(group.fetch(reader, sql))
    summed = [*dict.fromkeys((*SUMMED, *_QUANTITIES)), "cost"]
    rows = added_up(parts, summed).to_pylist()
    return [row | {name: int(row[name]) for name in summed[:-1]} for row in rows]
