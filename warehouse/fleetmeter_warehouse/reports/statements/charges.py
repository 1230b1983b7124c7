"""A month's calls, added up by the rates that they were charged at."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from functools import cache, partial
from typing import Any

import pyarrow as pa

from fleetmeter_core.events.finance import Rate
from fleetmeter_core.price_book import PriceBook, Scope, goes_by_report, of_advisor, own_counts, rates_of
from fleetmeter_core.quantities import ADVISOR, CALLS, SECONDS, TOKEN_COUNTS, advisors_counts, meters
from fleetmeter_core.tariff import MILLION, NO_RATE, Circumstances, to_picos
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.columns import MINUTE_US, WEEK_US
from fleetmeter_warehouse.kinds import day_charges
from fleetmeter_warehouse.ledger import Snapshot, by_day
from fleetmeter_warehouse.reports.file_groups import FileGroup, added_up, file_groups
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.statements.day_query import DayQuery, no_rows, sum_names
from fleetmeter_warehouse.reports.statements.tables import whole_rows
from fleetmeter_warehouse.reports.statements.terms import NO_STRETCH, TermsBook
from fleetmeter_warehouse.rollups import TOKENS
from fleetmeter_warehouse.sql import floor_among, label_parts, render, scan

SUMMED = ("calls", "unpriced_calls", *TOKENS, "microseconds")
METERS = (SECONDS, *TOKEN_COUNTS)
# The meter of calls that cost what their provider reported. Its unit is a pico of the books' currency.
REPORTED_COST = "reported_cost"

# The two endings of charges.sql.
_CALL_SUMS = """
sum(coalesce(summed_calls, 1)) AS calls,
-- A sum of an unknown number of calls must still show as unpriced, and pays a fee for one.
sum(greatest(summed_calls, 1)) AS billed_calls,
coalesce(sum(greatest(summed_calls, 1)) FILTER (cost IS NULL), 0) AS unpriced_calls,
count(*) FILTER (
    sent_at IS NULL AND summed_microseconds IS NULL AND (outcome = 'ok' OR input_tokens > 0 OR output_tokens > 0)
) AS untimed_calls,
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
    SELECT * REPLACE (unnest(map_values(quantities)) AS quantities), unnest(map_keys(quantities)) AS quantity_name
    FROM keyed
    WHERE quantities IS NOT NULL
)
"""
_SUMS = sum_names(day_charges.KIND)
# A time that has the terms of all the calls in a stored row.
_STORED_END_US = "coalesce(stretch_us, epoch_us)"


def charge_sums(reader: Reader, book: TermsBook, labels: Sequence[str]) -> pa.Table:
    """The rows of `charges.sql`. One with a `quantity_name` has only that further quantity. `labels` are SQL."""
    snapshot, keys = reader.snapshot, _keys(book, book.since, book.until, book.stretch_sql(), labels)
    found = {} if labels else {query: query.stored_rows(reader) for query in charge_days(snapshot, book)}
    stored = {query: rows for query, rows in found.items() if rows is not None}
    parts, summed_up = [], {file for query in stored for file in query.files}
    for group in file_groups(snapshot, book.period):
        files = tuple(file for file in group.files if file not in summed_up)
        if files or not (group.lasting or stored):
            parts.append(_of_group(replace(group, files=files, calls=scan(snapshot, "call", files)), keys, reader))
    if stored:
        # Each day has cut its rows at its own start, which the month need not.
        epoch, stretch = _epoch_sql(book, book.since, book.until, "epoch_us"), book.stretch_sql(_STORED_END_US)
        sql = f"SELECT * REPLACE ({epoch} AS epoch_us, {stretch} AS stretch_us) FROM days"
        parts.append(reader.fetch(sql, days=pa.concat_tables(stored.values())))
    return added_up([pa.concat_tables(parts, promote_options="default")], _SUMS)


def charge_days(snapshot: Snapshot, book: TermsBook) -> Iterator[DayQuery]:
    """One for the month's part of each UTC day. A change of terms on another day leaves its digest as it is."""
    compacted = (file for file in snapshot.files("call", book.since, book.until) if file.compacted)
    for day, files in by_day(compacted).items():
        midnight = datetime.combine(day, time(), UTC)
        since, until = max(midnight, book.since), min(midnight + timedelta(days=1), book.until)
        keys = _keys(book, since, until, book.stretch_sql() if book.divides(since, until) else NO_STRETCH, ())
        group = FileGroup(tuple(files), scan(snapshot, "call", files), TimeRange(since, until).sql(), lasting=False)
        yield DayQuery(day_charges.KIND, day, until, files, (keys, group.in_range), partial(_of_group, group, keys))


def _keys(book: TermsBook, since: datetime, until: datetime, stretch: str, labels: Sequence[str]) -> dict[str, str]:
    _, minutes, lengths = book.prices.breaks
    return {
        "labels": label_parts(labels)["labels"],
        "stretch": stretch,
        "node": "node" if book.prices_by_node else "NULL::VARCHAR",
        "epoch": _epoch_sql(book, since, until, "epoch_us(ended_at)"),
        "minute": floor_among(f"epoch_us(ended_at) % {WEEK_US} // {MINUTE_US}", minutes),
        "tier": floor_among("if(summed_calls IS NULL, input_tokens, prompt_tokens_min)", lengths),
        "advisor_tier": floor_among(f"if(advisor_model IS NULL, 0, quantities['{ADVISOR}input_tokens'])", lengths),
    }


def _epoch_sql(book: TermsBook, since: datetime, until: datetime, ended_us: str) -> str:
    starts = [since, *(at for at in book.prices.breaks.times if since < at < until)]
    return floor_among(ended_us, list(map(to_microseconds, starts)))


def _of_group(group: FileGroup, keys: Mapping[str, str], reader: Reader) -> pa.Table:
    def fetch(sums: str) -> pa.Table:
        parts = {"call": group.calls, "in_range": group.in_range, "sums": sums, **keys}
        return group.fetch(reader, render(template("statements/charges"), reader.snapshot, **parts))

    parts = [no_rows(day_charges.KIND), calls := fetch(_CALL_SUMS)]
    if any(calls["calls_with_quantities"].to_pylist()):
        parts.append(fetch(_QUANTITY_SUMS))
    return pa.concat_tables(parts, promote_options="permissive")


def charge_rows(book: PriceBook, sums: pa.Table) -> Iterator[dict[str, Any]]:
    """Those rows of `charge_sums` that count calls, each with `metered`: its quantities by rate."""
    keys = [name for name in sums.column_names if name not in (*_SUMS, "quantity_name")]
    quantities = defaultdict[tuple[Any, ...], dict[str, int]](dict)
    for row in whole_rows(sums.filter(sums["quantity_name"].is_valid())):
        quantities[tuple(map(row.get, keys))][row["quantity_name"]] = row["quantity"]
    rates = cache(partial(_rates, book))
    for row in whole_rows(sums.filter(sums["quantity_name"].is_null())):
        row["metered"] = dict(_metered(book, rates, row, quantities.get(tuple(map(row.get, keys)), {})))
        yield row


def _metered(
    book: PriceBook, rates: Callable[..., list[Rate]], row: Mapping[str, Any], quantities: Mapping[str, int]
) -> Iterator[tuple[Rate, int]]:
    if not row["charged"]:
        return
    scope = book.narrowed(Scope(row["provider"], row["model"], row["tenant"], row["priced_node"]))
    options = row["service_tier"], row["region"], row["served_model"], row["locality"] == "local"
    call = Circumstances(
        from_microseconds(row["epoch_us"]), row["tier"], *options, minute_of_week=row["minute_of_week"]
    )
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
