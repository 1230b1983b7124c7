"""The price list, and the calls that prices bear on."""

from collections.abc import Iterator, Set
from datetime import UTC, datetime, time
from itertools import product
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.prices import RATES, Price, Tier
from fleetmeter_core.history import periods
from fleetmeter_core.price_book import REPORTED_CURRENCY, PriceBook, Scope, goes_by_report
from fleetmeter_core.price_changes import rates_text
from fleetmeter_core.quantities import ADVISOR, CALLS, rate_name, undated
from fleetmeter_core.tariff import NO_RATE, Circumstances
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange, parse_time
from fleetmeter_warehouse.reports.reader import Reader, template
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.schema import MONEY, TIME
from fleetmeter_warehouse.sql import render

_LIST_SCHEMA = pa.schema(
    {
        **dict.fromkeys(Scope._fields, pa.string()),
        **dict.fromkeys(("valid_from", "valid_until"), TIME),
        "above_input_tokens": pa.int64(),
        **dict.fromkeys(RATES, MONEY),
        "context_window": pa.int64(),
        "capabilities": pa.string(),
        "set_at": TIME,
        # New columns go last, for programs that read the CSV by position.
        **dict.fromkeys(("service_tier", "region", "hours"), pa.string()),
        "multiplier": MONEY,
        **dict.fromkeys(("other_rates", "currency", "listed_in"), pa.string()),
        "stands_alone": pa.bool_(),
        "same_as": pa.string(),
    }
)


def list_prices(reader: Reader, at: str | None) -> pa.Table:
    moment = None if at is None else parse_time("at", at, reader.snapshot.billing.zone, datetime.now(UTC))
    return price_list(reader.snapshot.price_book, at=moment)


def price_list(book: PriceBook, *, at: datetime | None) -> pa.Table:
    """The prices that hold at a time, or all that stand. Each tier is a row, as `prices import` takes them."""
    rows: list[dict[str, Any]] = []
    for scope in sorted(book.histories, key=lambda scope: [name or "" for name in scope]):
        for price, until in periods(book.histories[scope]):
            if at is None or price is book.record_at(scope, at):
                rows += _list_rows(price, until)
    return pa.Table.from_pylist(rows, _LIST_SCHEMA)


def _list_rows(price: Price, until: datetime | None) -> Iterator[dict[str, Any]]:
    shared = {name: getattr(price, name) for name in (*Scope._fields, "valid_from", "currency", "set_at")}
    shared["valid_until"] = until
    own = {name: getattr(price, name) for name in (*RATES, "listed_in", "same_as", "context_window")}
    own |= {"other_rates": rates_text(price.other_rates), "capabilities": ",".join(price.capabilities) or None}
    yield shared | own | {"stands_alone": (price.has_rates and not price.layered) or None}
    for tier in price.tiers:
        own = {name: getattr(tier, name) for name in Tier.__struct_fields__}
        yield shared | own | {"other_rates": rates_text(tier.other_rates)}


class Gap(NamedTuple):
    """Calls of one kind that have no cost."""

    scope: Scope
    served_model: str | None
    advisor_model: str | None
    reported_currency: str | None
    meters: list[str]
    # The start of the first one's day in the billing zone, and that call itself.
    first_day: datetime
    first_scope: Scope
    first_call: Circumstances

    def concerns(self, scope: Scope) -> bool:
        names = filter(None, (self.scope.model, self.served_model, self.advisor_model))
        return scope.provider == self.scope.provider and any(scope.model in (name, undated(name)) for name in names)

    def cause(self, book: PriceBook) -> str | None:
        """What the first call lacks, unless that is a whole price."""
        call, lacks = self.first_call, f"Some calls of {self.scope.text} still have no price, for want of"
        tariff = book.tariff(self.first_scope, call)
        currencies = [price.currency for price in book.prices_at(self.first_scope, call.at, call.served_model)]
        for currency in [self.reported_currency] if self.reported_currency and goes_by_report(tariff) else currencies:
            if currency and book.exchange_picos(currency, call.at) is None:
                return f"{lacks} an exchange rate: fleetmeter fx {currency} RATE --from {self.first_day:%Y-%m-%d}"
        if tariff is None:
            return None
        if tariff.unknown_options:
            return f"{lacks} rates for {' and '.join(tariff.unknown_options)}."
        unrated = [meter for meter in self.meters if tariff.rate(meter) == NO_RATE and not meter.startswith(ADVISOR)]
        if unrated:
            return f"{lacks} {', '.join(map(rate_name, unrated))}."
        if tariff.rate(CALLS) == NO_RATE:
            return f"{lacks} a count of what the model is billed by."
        return f"{lacks} a rate of the advisor {self.advisor_model}." if self.advisor_model else None


def price_gaps(reader: Reader) -> list[Gap]:
    """Oldest first."""
    if not (days := _daily(reader, [], "unpriced_calls", None)):
        return []
    sql = render(template("price_gaps"), reader.snapshot, days[0]["bucket"])
    zone, gaps = reader.snapshot.billing.zone, []
    for row in reader.fetch(sql, {"reported_currency": REPORTED_CURRENCY}).to_pylist():
        scope, at = Scope(*(row[name] for name in Scope._fields)), row["first_at"].astimezone(UTC)
        options = row["service_tier"], row["region"], row["served_model"]
        call = Circumstances(at, 0, *options, lacks_quantities=not row["meters"])
        day = datetime.combine(at.astimezone(zone), time(), zone)
        named = (row[name] for name in ("served_model", "advisor_model", "reported_currency", "meters"))
        gaps.append(Gap._make((Scope(scope.provider, scope.model), *named, day, scope, call)))
    return gaps


def models_called(reader: Reader) -> set[str]:
    """As PROVIDER/MODEL, by their usual names too."""
    rows = totals(reader, Selection(), ["provider", "model"], None, ["calls"]).to_pylist()
    return {f"{row['provider']}/{name}" for row in rows for name in (row["model"], undated(row["model"]))}


def calls_before(reader: Reader, scopes: Set[Scope], until: datetime) -> tuple[int, datetime | None]:
    """How many calls in these scopes ended before `until`, and the start of the first one's day."""
    by = [name for name in Scope._fields if any(getattr(scope, name) for scope in scopes)]
    rows = [
        row
        for row in _daily(reader, by, "calls", until)
        if any(
            Scope(row["provider"], *narrowing) in scopes
            for narrowing in product(
                (row["model"], undated(row["model"])), (row.get("tenant"), None), (row.get("node"), None)
            )
        )
    ]
    return sum(row["calls"] for row in rows), rows[0]["bucket"] if rows else None


def _daily(reader: Reader, by: list[str], count: str, until: datetime | None) -> list[dict[str, Any]]:
    """The days and groups that have any such calls, oldest first."""
    selection = Selection(TimeRange(None, until, reader.snapshot.billing.zone))
    rows = totals(reader, selection, by, "day", [count])
    return list(rows.filter(pc.greater(rows[count], 0)).sort_by("bucket").to_pylist())
