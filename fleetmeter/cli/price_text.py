"""Prices as people type and read them."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation

from fleetmeter.cli.changes import UNCHANGED
from fleetmeter_control.operations.prices import PricesSet
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.control import check_amount
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.events.prices import RATES, Price, Tier
from fleetmeter_core.price_changes import PriceChange
from fleetmeter_core.text import counted, money_text
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.ranges import parse_time

_UNITS = dict(
    zip(
        RATES,
        ("a second", *(f"a million {kind} tokens" for kind in ("input", "cached", "cache-write", "output"))),
        strict=True,
    )
)


def amount(text: str, option: str) -> Decimal | None:
    """What was typed for an option that takes money. `none` is no amount."""
    if text.lower() == "none":
        return None
    try:
        check_amount(option, number := Decimal(text))
    except InvalidOperation:
        raise FleetmeterError(f"{option}: {text!r} is not an amount such as 4.40.") from None
    except ValueError as error:
        raise FleetmeterError(f"{error}.") from None
    return Decimal(f"{number.copy_abs():f}")


def signed_money(change: Decimal, billing: Billing) -> str:
    return f"{money_text(change, signed=True)} {billing.currency}"


def time_text(time: datetime, billing: Billing) -> str:
    return f"{time.astimezone(billing.zone):%Y-%m-%d %H:%M:%S %Z}".replace(" 00:00:00", "")


def optional_time(option: str, text: str | None, billing: Billing) -> datetime | None:
    return None if text is None else parse_time(option, text, billing.zone, datetime.now(UTC))


def effect_lines(done: PricesSet, changes: Sequence[PriceChange], writer: LedgerWriter) -> Iterator[str]:
    """What setting prices did to the books."""
    if not done.records or writer.dry_run:
        yield "This was a dry run, so nothing changed." if done.records else UNCHANGED
        return
    billing, repriced = writer.snapshot.billing, done.result.repriced_calls
    if repriced:
        change_text = signed_money(done.result.cost_change, billing)
        yield f"Re-priced {counted(repriced, 'call')}. Charges changed by {change_text}."
    elif any(change.valid_from and change.charges for change in changes):
        yield "No stored call changed its cost."
    if done.first_day:
        day = done.first_day.astimezone(billing.zone).date()
        earlier = counted(done.earlier_calls, "earlier call")
        yield f"This leaves {earlier} alone. To back-date it, repeat it with --from {day}."
    if len(changes) > 1 or not (done.first_day or repriced):
        models = (f"{change.scope.provider}/{change.scope.model}" for change in changes)
        yield from near_misses(writer.ledger, "model", models)


def record_lines(price: Price, billing: Billing) -> Iterator[str]:
    """All that a record says, indented to stand below its name."""
    currency = billing.currency
    yield from (f"  {rate}" for rate in _rates(price, currency))
    if not price.has_rates:
        yield "  no price of its own"
    for tier in price.tiers:
        yield f"  above {tier.above_input_tokens:,} input tokens: {', '.join(_rates(tier, currency))}"
    if price.context_window:
        yield f"  context window: {price.context_window:,} tokens"
    if price.capabilities:
        yield f"  capabilities: {', '.join(price.capabilities)}"


def _rates(holder: Price | Tier, currency: str) -> list[str]:
    rates = {unit: getattr(holder, name, None) for name, unit in _UNITS.items()}
    return [f"{rate:f} {currency} {unit}" for unit, rate in rates.items() if rate is not None]
