"""Stage 4: the price rule of `fleetmeter_core.price_book`, over a table of calls."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.traffic import UNSERVED_OUTCOMES
from fleetmeter_core.price_book import MILLION, PriceBook, Quantities, Rates, Scope, cost_picos, from_picos, rates_for
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import Flags, Integers, duration_microseconds, flags, group_rows, integers
from fleetmeter_warehouse.schema import MONEY

PRICING_COLUMNS = (
    *(*Scope._fields, "outcome", "locality", "sent_at", "ended_at"),
    *("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens"),
)

_NO_CHARGE = Rates(0, 0, 0, 0, 0)


def price(calls: pa.Table, book: PriceBook) -> pa.Table:
    return calls.append_column("cost", costs(calls, book))


def costs(calls: pa.Table, book: PriceBook) -> pa.Array:
    """Each call's cost, null for a remote one that has no price."""
    input_tokens, ended_us = integers(calls["input_tokens"]), integers(calls["ended_at"])
    of_row, first_rows = group_rows(*_price_keys(calls, book, ended_us, input_tokens))
    rates = []
    scopes = zip(*(calls[name].take(first_rows).to_pylist() for name in Scope._fields), strict=True)
    for scope, at_us, tokens in zip(
        scopes, ended_us[first_rows].tolist(), input_tokens[first_rows].tolist(), strict=True
    ):
        found = book.price_at(Scope(*scope), from_microseconds(at_us))
        rates.append(None if found is None else rates_for(found, tokens))

    served = ~flags(pc.is_in(calls["outcome"], pa.array(UNSERVED_OUTCOMES)))
    cached, written = integers(calls["cached_tokens"]), integers(calls["cache_write_tokens"])
    plain = np.maximum(input_tokens - cached - written, 0)
    measured = (duration_microseconds(calls), plain, cached, written, integers(calls["output_tokens"]))
    quantities = Quantities(*(quantity * served for quantity in measured))
    unpriced = np.array([found is None for found in rates], bool)[of_row]
    unknown = unpriced & served & flags(pc.equal(calls["locality"], "remote"))
    return _charge(quantities, [found or _NO_CHARGE for found in rates], of_row, unknown)


def _price_keys(
    calls: pa.Table, book: PriceBook, ended_us: Integers, input_tokens: Integers
) -> list[pa.ChunkedArray | Integers]:
    """Columns in which two calls are equal only if the same rates apply to them."""
    prices = [price for history in book.histories.values() for price in history]
    keys = [calls["provider"], calls["model"]]
    for name in ("tenant", "node"):
        if named := {getattr(scope, name) for scope in book.histories} - {None}:
            keys.append(pc.index_in(calls[name], pa.array(named, pa.string())))
    keys.append(_band(ended_us, (to_microseconds(price.valid_from) for price in prices)))
    keys.append(_band(input_tokens, (tier.above_input_tokens + 1 for price in prices for tier in price.tiers)))
    return keys


def _band(values: Integers, band_starts: Iterable[int]) -> Integers:
    return np.searchsorted(np.array(sorted(set(band_starts)), np.int64), values, side="right")


def _charge(quantities: Quantities, rates: list[Rates], of_row: Integers, unknown: Flags) -> pa.Array:
    highest = [max((group[index] for group in rates), default=0) for index in range(len(Rates._fields))]
    bound = sum(
        int(q.max(initial=1)) * max(rate // MILLION + 1, MILLION) for q, rate in zip(quantities, highest, strict=True)
    )
    fits = max(bound, *highest) < 2**62
    # Python's own integers take over in the rare batch that could overflow 64 bits.
    number_type = np.int64 if fits else object
    by_group = np.array(rates, number_type).reshape(-1, len(Rates._fields))
    picos = cost_picos(
        Quantities(*(quantity.astype(number_type, copy=False) for quantity in quantities)),
        Rates(*(column[0] if len(set(column)) == 1 else column[of_row] for column in by_group.T)),
    )
    if fits:
        return pa.array(picos, mask=unknown).cast(pa.decimal128(MONEY.precision, 0)).view(MONEY)
    return pa.array([None if null else from_picos(cost) for cost, null in zip(picos, unknown, strict=True)], MONEY)
