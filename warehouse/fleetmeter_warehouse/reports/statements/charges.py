"""A month's calls, added up by the rates that they were charged at."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import pyarrow as pa

from fleetmeter_core.events.finance import Rate
from fleetmeter_core.price_book import PriceBook, Scope, goes_by_report, of_advisor, own_counts, rates_of
from fleetmeter_core.quantities import ADVISOR, CALLS, SECONDS, TOKEN_COUNTS, advisors_counts, meters
from fleetmeter_core.tariff import MILLION, NO_RATE, Circumstances, to_picos
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import MINUTE_US, WEEK_US
from fleetmeter_warehouse.reports.file_groups import added_up, file_groups
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.statements.tables import WHOLE, whole_rows
from fleetmeter_warehouse.rollups import TOKENS
from fleetmeter_warehouse.sql import floor_among, label_parts, render

SUMMED = ("calls", "unpriced_calls", *TOKENS, "microseconds")
METERS = (SECONDS, *TOKEN_COUNTS)
# The meter of calls that cost what their provider reported. Its unit is a pico of the books' currency.
REPORTED_COST = "reported_cost"

_SUMS = (*SUMMED, "billed_calls", "calls_with_quantities", "plain_input_tokens", "cost", "quantity")
_NO_QUANTITIES = pa.schema({"name": pa.string(), "quantity": WHOLE}).empty_table()
# The two endings of charges.sql.
_CALL_SUMS = """
sum(coalesce(summed_calls, 1)) AS calls,
-- A sum of an unknown number of calls must still show as unpriced, and pays a fee for one.
sum(greatest(summed_calls, 1)) AS billed_calls,
coalesce(sum(greatest(summed_calls, 1)) FILTER (cost IS NULL), 0) AS unpriced_calls,
count(quantities) AS calls_with_quantities,
coalesce(sum(input_tokens), 0) AS input_tokens,
coalesce(sum(cached_tokens), 0) AS cached_tokens,
coalesce(sum(cache_write_tokens), 0) AS cache_write_tokens,
coalesce(sum(output_tokens), 0) AS output_tokens,
coalesce(sum(reasoning_tokens), 0) AS reasoning_tokens,
coalesce(sum(coalesce(summed_microseconds, epoch_us(ended_at) - epoch_us(sent_at))), 0) AS microseconds,
sum(greatest(input_tokens - coalesce(cached_tokens, 0) - coalesce(cache_write_tokens, 0), 0)) AS plain_input_tokens,
coalesce(sum(cost), 0) AS cost
FROM keyed
"""
_QUANTITY_SUMS = """
sum(quantities) AS quantity
FROM (
    SELECT * REPLACE (unnest(map_values(quantities)) AS quantities), unnest(map_keys(quantities)) AS name
    FROM keyed
    WHERE quantities IS NOT NULL
)
"""


def charge_sums(reader: Reader, period: TimeRange, labels: Sequence[str]) -> pa.Table:
    """The rows of `charges.sql`. One with a `name` has only that further quantity. `labels` are SQL."""
    assert period.since and period.until
    book = reader.snapshot.price_book
    times, minutes, lengths = book.breaks
    starts = [period.since, *(at for at in times if period.since < at < period.until)]
    advisor_prompt = f"if(advisor_model IS NULL, 0, quantities['{ADVISOR}input_tokens'])"
    keys = {
        "node": "node" if any(scope.node for scope in book.histories) else "NULL",
        "labels": label_parts(labels)["labels"],
        "epoch": floor_among("epoch_us(ended_at)", list(map(to_microseconds, starts))),
        "minute": floor_among(f"epoch_us(ended_at) % {WEEK_US} // {MINUTE_US}", minutes),
        "tier": floor_among("if(summed_calls IS NULL, input_tokens, prompt_tokens_min)", lengths),
        "advisor_tier": floor_among(advisor_prompt, lengths),
    }
    parts = []
    for group in file_groups(reader.snapshot, period):
        sql = partial(
            render, template("statements/charges"), reader.snapshot, call=group.calls, in_range=group.in_range
        )
        parts.append(part := group.fetch(reader, sql(sums=_CALL_SUMS, **keys)))
        if any(part["calls_with_quantities"].to_pylist()):
            parts.append(group.fetch(reader, sql(sums=_QUANTITY_SUMS, **keys)))
    return added_up([pa.concat_tables([*parts, _NO_QUANTITIES], promote_options="default")], _SUMS)


def charge_rows(book: PriceBook, sums: pa.Table) -> Iterator[dict[str, Any]]:
    """Those rows of `charge_sums` that count calls, each with `metered`: its quantities by rate."""
    keys = [name for name in sums.column_names if name not in (*_SUMS, "name")]
    quantities = defaultdict[tuple[Any, ...], dict[str, int]](dict)
    for row in whole_rows(sums.filter(sums["name"].is_valid())):
        quantities[tuple(map(row.get, keys))][row["name"]] = row["quantity"]
    rates = cache(partial(_rates, book))
    for row in whole_rows(sums.filter(sums["name"].is_null())):
        row["metered"] = dict(_metered(book, rates, row, quantities.get(tuple(map(row.get, keys)), {})))
        yield row


def _metered(
    book: PriceBook, rates: Callable[..., list[Rate]], row: Mapping[str, Any], quantities: Mapping[str, int]
) -> Iterator[tuple[Rate, int]]:
    if not row["charged"]:
        return
    scope = book.narrowed(Scope(row["provider"], row["model"], row["tenant"], row["priced_node"]))
    options = row["service_tier"], row["region"], row["served_model"], row["locality"] == "local"
    call = Circumstances(from_microseconds(row["epoch"]), row["tier"], *options, minute_of_week=row["minute"])
    if row["reports_only_cost"] or (row["reports_cost"] and goes_by_report(book.tariff(scope, call))):
        yield Rate(REPORTED_COST, MILLION, None), to_picos(row["cost"])
        return
    counts = {name: row[name] for name in TOKEN_COUNTS} | {SECONDS: row["microseconds"], CALLS: row["billed_calls"]}
    counts["input_tokens"] = row["plain_input_tokens"] + row["cached_tokens"] + row["cache_write_tokens"]
    counts |= quantities
    used = meters(own_counts(counts))
    for rate in rates(scope, call, *used):
        yield rate, used[rate.meter]
    if advice := advisors_counts(quantities):
        used = meters(advice)
        for rate in rates(*of_advisor(scope, call, row["advisor_model"], row["advisor_tier"]), *used):
            if used[rate.meter]:
                yield rate._replace(meter=ADVISOR + rate.meter), used[rate.meter]


def _rates(book: PriceBook, scope: Scope, call: Circumstances, *used: str) -> list[Rate]:
    """Of those meters that are charged for."""
    tariff = book.tariff(scope, call)
    listed = rates_of(book.tariff(scope._replace(tenant=None), call) or tariff, used, is_local=call.is_local)
    valid_from = tariff.valid_from if tariff else None
    return [
        Rate(meter, picos, valid_from, None if listed[meter] in (picos, NO_RATE) else listed[meter])
        for meter, picos in rates_of(tariff, used, is_local=call.is_local).items()
        if picos != NO_RATE and (picos or meter not in (SECONDS, CALLS))
    ]
