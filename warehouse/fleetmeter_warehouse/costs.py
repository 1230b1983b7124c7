"""The price rule of `fleetmeter_core.price_book`, over a table of calls."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.traffic import UNSERVED_OUTCOMES
from fleetmeter_core.price_book import (
    REPORTED_CURRENCY,
    PriceBook,
    Scope,
    goes_by_report,
    of_advisor,
    own_counts,
    rates_of,
)
from fleetmeter_core.quantities import ADVISOR, CALLS, SECONDS, TOKEN_COUNTS, WHOLE_OF, advisors_counts, meters
from fleetmeter_core.tariff import MILLION, Circumstances, Tariff, charge, times
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import (
    MINUTE_US,
    WEEK_US,
    Flags,
    Integers,
    billed_microseconds,
    flags,
    group_rows,
    integers,
)
from fleetmeter_warehouse.schema import MONEY

_OPTIONS = ("service_tier", "region", "served_model", "advisor_model", "reported_currency")
# These choose a call's rates, so only calls that agree in them may be added up into one row.
PRICING_KEYS = (*Scope._fields, *_OPTIONS, "outcome", "locality", "ended_at", "prompt_tokens_min")
_AMOUNTS = ("sent_at", *TOKEN_COUNTS, "quantities", "reported_cost", "summed_calls", "summed_microseconds")
PRICING_COLUMNS = (*PRICING_KEYS, *_AMOUNTS)

_WHOLE_PICOS = pa.decimal128(MONEY.precision, 0)
# Stands for all the quantities that no price has a rate for, so that a batch needs no column for each name in it.
_UNKNOWN = "?"


def costs(calls: pa.Table, book: PriceBook) -> pa.Array:
    """Each call's cost, null where `PriceBook.cost_of` has none."""
    counts = _counts(calls, book)
    advice = advisors_counts(counts)
    groups = _Groups(calls, book, advice.get("input_tokens"))
    tariffs = [book.tariff(scope, call) for scope, call, _ in groups.terms]
    picos, unknown = groups.charge(tariffs, meters(own_counts(counts)))
    if advice:
        advised = (
            of_advisor(scope, call, row["advisor_model"], row["advisor_prompt"]) for scope, call, row in groups.terms
        )
        more_picos, more_unknown = groups.charge([book.tariff(*terms) for terms in advised], meters(advice))
        picos, unknown = picos + more_picos, unknown | more_unknown
    if calls["reported_cost"].null_count < len(calls):
        lacks_tokens = flags(calls["input_tokens"].is_null()) & flags(calls["output_tokens"].is_null())
        by_report = lacks_tokens | np.array(list(map(goes_by_report, tariffs)))[groups.of_row]
        rows = flags(calls["reported_cost"].is_valid()) & by_report
        picos = picos.astype(object)
        picos[rows], unknown[rows] = _converted(calls["reported_cost"].filter(rows), groups, rows, book)
    served = ~flags(pc.is_in(calls["outcome"], pa.array(UNSERVED_OUTCOMES)))
    whole_picos = pa.array(picos * served, _WHOLE_PICOS if picos.dtype == object else None, mask=unknown & served)
    return whole_picos.cast(_WHOLE_PICOS).view(MONEY)


def partial_costs(calls: pa.Table, book: PriceBook) -> pa.Array:
    """`PriceBook.spend_of` for calls that have no cost."""
    changed = {
        "reported_cost": pa.nulls(len(calls), MONEY),
        "served_model": pc.coalesce(calls["requested_model"], calls["served_model"]),
    }
    return costs(pa.table({name: calls[name] for name in calls.column_names} | changed), book.partial)


class _Groups:
    """Calls to which the same rates apply, so that the book is asked once for each group."""

    def __init__(self, calls: pa.Table, book: PriceBook, advisor_prompts: Integers | None) -> None:
        ended_us, prompts = integers(calls["ended_at"]), integers(calls["input_tokens"])
        if calls["summed_calls"].null_count < len(calls):
            prompts = np.where(flags(calls["summed_calls"].is_valid()), integers(calls["prompt_tokens_min"]), prompts)
        remote = flags(pc.equal(calls["locality"], "remote"))
        lacks_quantities = flags(pc.equal(calls["outcome"], "ok")) & flags(calls["quantities"].is_null())
        keys: list[Any] = [calls["provider"], calls["model"], remote + 2 * lacks_quantities]
        keys += [calls[name] for name in _OPTIONS if calls[name].null_count < len(calls)]
        for name in ("tenant", "node"):
            if named := {getattr(scope, name) for scope in book.histories} - {None}:
                keys.append(pc.index_in(calls[name], pa.array(named, pa.string())))
        times_at, minutes, lengths = book.breaks
        keys.append(_band(ended_us, list(map(to_microseconds, times_at))))
        if len(minutes) > 1:
            keys.append(_band(ended_us % WEEK_US // MINUTE_US, minutes))
        if len(lengths) > 1:
            keys += [_band(tokens, lengths) for tokens in (prompts, advisor_prompts) if tokens is not None]
        self.of_row, first_rows = group_rows(*keys)
        numbers = {"us": ended_us, "prompt": prompts, "remote": remote, "lacks_quantities": lacks_quantities}
        numbers["advisor_prompt"] = prompts * 0 if advisor_prompts is None else advisor_prompts
        firsts = {name: calls[name].take(first_rows) for name in (*Scope._fields, *_OPTIONS)}
        firsts |= {name: column[first_rows] for name, column in numbers.items()}
        self.terms = list(map(_terms, pa.table(firsts).to_pylist()))

    def charge(self, tariffs: Sequence[Tariff | None], used: Mapping[str, Integers]) -> tuple[Integers, Flags]:
        used = {meter: quantity for meter, quantity in used.items() if np.any(quantity)}
        by_group = [
            rates_of(tariff, used, is_local=call.is_local)
            for tariff, (_, call, _) in zip(tariffs, self.terms, strict=True)
        ]
        rates = {meter: [group[meter] for group in by_group] for meter in used}
        highest = {meter: max(rates[meter]) for meter in used}
        bound = sum(int(used[meter].max()) * max(rate // MILLION + 1, MILLION) for meter, rate in highest.items())
        # Python's own integers take over in the rare batch that could overflow 64 bits.
        number_type = np.int64 if max([bound, *highest.values()]) < 2**61 else object
        picos, unrated = charge(
            {meter: quantity.astype(number_type, copy=False) for meter, quantity in used.items()},
            {
                meter: values[0] if len(set(values)) == 1 else np.array(values, number_type)[self.of_row]
                for meter, values in rates.items()
            },
        )
        return np.zeros(len(self.of_row), number_type) + picos, np.zeros(len(self.of_row), bool) | unrated


def _terms(row: dict[str, Any]) -> tuple[Scope, Circumstances, dict[str, Any]]:
    options = row["service_tier"], row["region"], row["served_model"]
    call = Circumstances(
        from_microseconds(row["us"]), row["prompt"], *options, not row["remote"], row["lacks_quantities"]
    )
    return Scope(*(row[name] for name in Scope._fields)), call, row


def _counts(calls: pa.Table, book: PriceBook) -> dict[str, Integers]:
    counts = {name: integers(calls[name]) for name in TOKEN_COUNTS}
    counts |= {SECONDS: billed_microseconds(calls), CALLS: np.maximum(integers(calls["summed_calls"]), 1)}
    if calls["quantities"].null_count < len(calls):
        counts |= _further_counts(calls["quantities"].combine_chunks(), book)
    return counts


def _further_counts(quantities: pa.MapArray, book: PriceBook) -> Iterator[tuple[str, Integers]]:
    entries = quantities.cast(pa.list_(pa.struct([("key", pa.string()), ("value", pa.int64())])))
    rows, (keys, values) = integers(entries.value_parent_indices()), entries.flatten().flatten()
    known = sorted({*book.rated_meters, *TOKEN_COUNTS, *WHOLE_OF, SECONDS, CALLS})
    names = [_UNKNOWN, ADVISOR + _UNKNOWN, *known, *(ADVISOR + name for name in known)]
    places = integers(pc.coalesce(pc.index_in(keys, pa.array(names)), pc.starts_with(keys, ADVISOR).cast(pa.int32())))
    for place in np.unique(places).tolist():
        counts, chosen = np.zeros(len(quantities), np.int64), places == place
        np.add.at(counts, rows[chosen], integers(values)[chosen])
        yield names[place], counts


def _converted(amounts: pa.ChunkedArray, groups: _Groups, rows: Flags, book: PriceBook) -> tuple[Integers, Flags]:
    """The reported costs of these rows in the books' currency, and which lack an exchange rate. 0 needs none."""
    rates = [
        book.exchange_picos(row["reported_currency"] or REPORTED_CURRENCY, call.at) or 0
        for _, call, row in groups.terms
    ]
    by_row = np.array(rates, object)[groups.of_row[rows]]
    # A decimal is stored as two words, which are much quicker to read than a Python decimal is to make.
    whole = amounts.combine_chunks()
    low, high = np.frombuffer(whole.buffers()[1] or b"", np.uint64, 2 * len(whole), 16 * whole.offset).reshape(-1, 2).T
    return times(low.astype(object) + (high.astype(object) << 64), by_row), (by_row == 0) & ((low | high) != 0)


def _band(values: Integers, band_starts: Sequence[int]) -> Integers:
    return np.searchsorted(np.array(band_starts, np.int64), values, side="right")
