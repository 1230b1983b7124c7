"""A month's calls, added up by the rates that they were charged at."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fleetmeter_core.events.finance import Rate
from fleetmeter_core.price_book import PriceBook, Scope, goes_by_report, of_advisor, own_counts, rates_of
from fleetmeter_core.quantities import ADVISOR, CALLS, SECONDS, TOKEN_COUNTS, advisors_counts, meters
from fleetmeter_core.tariff import MILLION, NO_RATE, Circumstances, to_picos
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import MINUTE_US, WEEK_US
from fleetmeter_warehouse.reports.file_groups import added_up, file_groups
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.rollups import TOKENS
from fleetmeter_warehouse.sql import floor_among, label_parts, render

SUMMED = ("calls", "unpriced_calls", *TOKENS, "microseconds")
METERS = (SECONDS, *TOKEN_COUNTS)
# The meter of calls that cost what their provider reported. Its unit is a pico of the books' currency.
REPORTED_COST = "reported_cost"

_COUNTS = (*SUMMED, "billed_calls", "calls_with_quantities", "plain_input_tokens")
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


def charge_rows(reader: Reader, period: TimeRange, labels: Sequence[str]) -> list[dict[str, Any]]:
    """The rows of `charges.sql`, each with `metered`: its quantities by rate. `labels` are SQL."""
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
    return [row | {"metered": dict(_metered(book, row))} for row in _sums(reader, period, keys)]


def _metered(book: PriceBook, row: Mapping[str, Any]) -> Iterator[tuple[Rate, int]]:
    if not row["charged"]:
        return
    scope = Scope(row["provider"], row["model"], row["tenant"], row["priced_node"])
    options = row["service_tier"], row["region"], row["served_model"], row["locality"] == "local"
    call = Circumstances(from_microseconds(row["epoch"]), row["tier"], *options, minute_of_week=row["minute"])
    if row["reports_only_cost"] or (row["reports_cost"] and goes_by_report(book.tariff(scope, call))):
        yield Rate(REPORTED_COST, MILLION, None), to_picos(row["cost"])
        return
    counts = {name: row[name] for name in TOKEN_COUNTS} | {SECONDS: row["microseconds"], CALLS: row["billed_calls"]}
    counts["input_tokens"] = row["plain_input_tokens"] + row["cached_tokens"] + row["cache_write_tokens"]
    counts |= row["quantities"]
    yield from _at_rates(book, scope, call, meters(own_counts(counts)))
    if advice := advisors_counts(counts):
        advised = of_advisor(scope, call, row["advisor_model"], row["advisor_tier"])
        for rate, quantity in _at_rates(book, *advised, meters(advice)):
            if quantity:
                yield rate._replace(meter=ADVISOR + rate.meter), quantity


def _at_rates(
    book: PriceBook, scope: Scope, call: Circumstances, used: Mapping[str, int]
) -> Iterator[tuple[Rate, int]]:
    tariff = book.tariff(scope, call)
    rates = rates_of(tariff, used, is_local=call.is_local)
    listed = rates_of(book.tariff(scope._replace(tenant=None), call) or tariff, used, is_local=call.is_local)
    for meter, picos in rates.items():
        if picos != NO_RATE and (picos or meter not in (SECONDS, CALLS)):
            list_picos = None if listed[meter] in (picos, NO_RATE) else listed[meter]
            yield Rate(meter, picos, tariff.valid_from if tariff else None, list_picos), used[meter]


def _sums(reader: Reader, period: TimeRange, keys: Mapping[str, str]) -> list[dict[str, Any]]:
    parts = []
    quantities: dict[frozenset[Any], dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for group in file_groups(reader.snapshot, period):
        values = {"call": group.calls, "in_range": group.in_range, **keys}
        sql = render(template("statements/charges"), reader.snapshot, sums=_CALL_SUMS, **values)
        parts.append(part := group.fetch(reader, sql))
        if any(part["calls_with_quantities"].to_pylist()):
            sql = render(template("statements/charges"), reader.snapshot, sums=_QUANTITY_SUMS, **values)
            for row in group.fetch(reader, sql).to_pylist():
                name, quantity = row.pop("name"), int(row.pop("quantity"))
                quantities[frozenset(row.items())][name] += quantity
    rows: list[dict[str, Any]] = added_up(parts, [*_COUNTS, "cost"]).to_pylist()
    for row in rows:
        key = frozenset((name, value) for name, value in row.items() if name not in (*_COUNTS, "cost"))
        row |= {name: int(row[name]) for name in _COUNTS} | {"quantities": quantities.get(key, {})}
    return rows
