"""Dated rates from other currencies into the books' own."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

from fleetmeter_control.operation import FINANCE, When, operation, time_of
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.errors import NotFound
from fleetmeter_core.events.fields import EARLIEST_TIME, doc
from fleetmeter_core.events.finance import Currency
from fleetmeter_core.events.prices import ExchangeRate
from fleetmeter_core.history import began_when_made, periods, record_at
from fleetmeter_core.price_book import PriceBook
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.reader import Reader


@dataclass
class RatePeriod:
    currency: str
    rate: Decimal
    valid_from: datetime
    valid_until: datetime | None
    actor: str | None
    reason: str | None


@dataclass
class ExchangeRateSet:
    # All of the currency's, afterwards.
    rates: list[RatePeriod]
    changed: bool = False
    repriced_calls: int = 0
    cost_change: Decimal = Decimal(0)


@operation("GET /v1/fx", roles=(*FINANCE, "read-only"))
def list_exchange_rates(reader: Reader, *, currency: Currency | None = None) -> list[RatePeriod]:
    """The exchange rates that stand, oldest first."""
    return _periods(reader.snapshot.price_book, currency)


@operation("PUT /v1/fx/{currency}", roles=FINANCE)
def set_exchange_rate(
    writer: LedgerWriter,
    *,
    currency: Currency,
    rate: Annotated[Decimal, doc("What one unit of it is worth in the books' currency")],
    from_: When | None = None,
) -> ExchangeRateSet:
    """Set an exchange rate, and re-price the calls that it applies to.

    Without `from`, a currency's first rate holds for all time, and a later one from now on.
    """
    book, now = writer.snapshot.price_book, datetime.now(UTC)
    if currency == book.currency:
        raise BadParameter("currency", f"the books are in {currency} themselves.")
    history = book.exchange_rates.get(currency, [])
    start = time_of("from", from_, writer.snapshot.billing) or (now if history else EARLIEST_TIME)
    event = checked(ExchangeRate, currency=currency, valid_from=start, rate=rate)
    # A rate that lies ahead only because a clock was fast must not undo one that is set after it.
    ahead = [record for record in history if start == now < record.valid_from and began_when_made(record)]
    standing = record_at(history, start)
    if standing and standing.rate == rate and start in (now, standing.valid_from) and not ahead:
        return ExchangeRateSet(_periods(book, currency))
    return _store(writer, currency, [event, *map(_withdrawal, ahead)])


@operation("DELETE /v1/fx/{currency}", roles=FINANCE, creates_ledger=False)
def undo_exchange_rate(writer: LedgerWriter, *, currency: Currency, from_: When | None = None) -> ExchangeRateSet:
    """Withdraw the rate that holds at `from`, by default the latest, so that the one before it goes on.

    The same request again changes nothing. To withdraw that earlier rate too, give its own `from`.
    """
    history = writer.snapshot.price_book.exchange_rates.get(currency, [])
    start = time_of("from", from_, writer.snapshot.billing)
    record = record_at(history, start) if start else next(reversed(history), None)
    if _is_withdrawn_already(writer, currency, start, record):
        return ExchangeRateSet(_periods(writer.snapshot.price_book, currency))
    if not record:
        raise NotFound(f"{currency} has no exchange rate{' at that time' * bool(start)}.")
    return _store(writer, currency, [_withdrawal(record)])


def _is_withdrawn_already(
    writer: LedgerWriter, currency: str, start: datetime | None, record: ExchangeRate | None
) -> bool:
    """Whether this may be a repeat of the currency's last change, and would take away the rate before that one."""
    if writer.caller is None or writer.caller.idempotency_key:
        return False
    last = next(
        (event for event in reversed(writer.snapshot.controls(ExchangeRate)) if event.currency == currency), None
    )
    if last is None or last.rate is not None:
        return False
    return (start is None or last.valid_from <= start) and (record is None or record.valid_from < last.valid_from)


def _withdrawal(record: ExchangeRate) -> ExchangeRate:
    return ExchangeRate(currency=record.currency, valid_from=record.valid_from, rate=None)


def _store(writer: LedgerWriter, currency: str, events: list[ExchangeRate]) -> ExchangeRateSet:
    result = writer.store_changes(events)
    rates = _periods(writer.snapshot.price_book, currency)
    return ExchangeRateSet(rates, True, result.repriced_calls, result.cost_change)


def _periods(book: PriceBook, currency: str | None) -> list[RatePeriod]:
    return [
        RatePeriod(record.currency, record.rate, record.valid_from, until, record.actor, record.reason)
        for name, history in sorted(book.exchange_rates.items())
        for record, until in periods(history)
        if record.rate and currency in (None, name)
    ]
