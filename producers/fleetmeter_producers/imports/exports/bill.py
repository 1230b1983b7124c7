"""A provider's export as what it bills for each day and model."""

import json
from collections import defaultdict
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from fleetmeter_core.events.traffic import Call
from fleetmeter_core.price_book import REPORTED_CURRENCY, PriceBook, from_picos
from fleetmeter_core.reconciliation import Billed
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_producers.imports.exports.reader import export_sql
from fleetmeter_producers.imports.fields import Layout
from fleetmeter_producers.imports.source import Source
from fleetmeter_producers.imports.usage import UsageLog

# A provider's clock and a proxy's differ a little, so a log of single calls stands for a little more than its time.
_CLOCK_SLACK = timedelta(minutes=1)
_HALF_CENT = Decimal("0.005")
_TOKENS = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")


@dataclass(frozen=True)
class Bill:
    title: str
    since: datetime
    until: datetime
    # By day, provider and model. A model may have several parts in a day.
    days: dict[tuple[date, str, str], list[Billed]]
    has_amounts: bool
    has_unfinished_rows: bool


def read_bill(source: Source, layout: Layout, book: PriceBook) -> Bill:
    """Tokens that come without an amount are priced by the book."""
    log = UsageLog(source, layout, only_exports=True)
    assert log.export
    with log.staged() as staged:
        if staged.faults:
            first = min(staged.faults, key=lambda fault: fault.line)
            raise source.refusal(f"line {first.line}: {first.reason}. A part of a bill cannot be compared.")
        read = staged.rows(export_sql("billed_days")).to_pylist() if staged.row_count else []
    saved_us = to_microseconds(source.saved_at)
    rows = [row for row in read if row["middle_us"] is None or row["until_us"] <= saved_us]
    if not rows:
        raise source.refusal("it bills nothing for any time that was over when it was saved.")
    days = defaultdict(list)
    for row in rows:
        tokens = [row[name] for name in ("input_tokens", "output_tokens") if row[name] is not None]
        amount, rounding = _reported(source, row, book) if row["is_reported"] else (_priced(row, book), Decimal(0))
        calls = row["calls"] if row["calls"] or row["middle_us"] is None else None
        billed = Billed(amount, calls, sum(tokens) if tokens or calls is not None else None, rounding)
        days[row["day"], row["provider"], row["model"]].append(billed)
    slack = _CLOCK_SLACK * (rows[0]["middle_us"] is None)
    since = from_microseconds(min(row["since_us"] for row in rows)) - slack
    until = from_microseconds(max(row["until_us"] for row in rows)) + slack
    return Bill(log.export.title, since, until, days, any(row["is_reported"] for row in rows), len(rows) < len(read))


def _reported(source: Source, row: dict[str, Any], book: PriceBook) -> tuple[Decimal, Decimal]:
    currency = row["reported_currency"] or REPORTED_CURRENCY
    if (picos := book.exchange_picos(currency, _time_of(row))) is None:
        raise source.refusal(
            f"it is in {currency}. Give a rate first: fleetmeter fx {currency} RATE --from {row['day']}"
        )
    rate = from_picos(picos)
    return row["reported_cost"] * rate, _HALF_CENT * row["row_count"] * row["in_cents"] * rate


def _priced(row: dict[str, Any], book: PriceBook) -> Decimal | None:
    """At the price for all tenants, since that is the provider's."""
    quantities = {name: count * row["row_count"] for name, count in json.loads(row["quantities"] or "{}").items()}
    given = {name: row[name] for name in ("provider", "model", "service_tier", "region", "prompt_tokens_min", *_TOKENS)}
    call = Call(
        id="", node="", tenant="", ended_at=_time_of(row), summed_calls=row["calls"], quantities=quantities, **given
    )
    return book.cost_of(call)


def _time_of(row: dict[str, Any]) -> datetime:
    return from_microseconds(row["middle_us"] or row["since_us"])
