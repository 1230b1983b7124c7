"""Prices as people type and read them."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal, InvalidOperation

from fleetmeter.cli.changes import UNCHANGED
from fleetmeter_control.operations.prices import PricesSet
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.control import check_amount
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.events.prices import Price, Tier, rates_in
from fleetmeter_core.quantities import SECONDS, meter_of
from fleetmeter_core.text import counted, money_text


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
    return f"{money_text(change, billing.currency, signed=True)} {billing.currency}"


def time_text(time: datetime, billing: Billing) -> str:
    return f"{time.astimezone(billing.zone):%Y-%m-%d %H:%M:%S %Z}".replace(" 00:00:00", "")


def repricing_text(calls: int, change: Decimal, billing: Billing) -> str:
    if not calls:
        return "No stored call changed its cost."
    return f"Re-priced {counted(calls, 'call')}. Charges changed by {signed_money(change, billing)}."


def effect_lines(done: PricesSet, billing: Billing, *, dry_run: bool = False) -> Iterator[str]:
    """What setting prices did to the books."""
    if not done.records or dry_run:
        yield "This was a dry run, so nothing changed." if done.records else UNCHANGED
    if done.repriced_calls is not None:
        yield repricing_text(done.repriced_calls, done.cost_change, billing)
    if done.first_day:
        day = done.first_day.astimezone(billing.zone).date()
        earlier = counted(done.earlier_calls, "earlier call")
        yield f"This leaves {earlier} alone. To back-date it, repeat it with --from {day}."
    yield from done.notes


def record_lines(price: Price, billing: Billing) -> Iterator[str]:
    """All that a record says, indented to stand below its name."""
    currency = price.currency or billing.currency
    yield from (f"  {rate}" for rate in _rates(price, currency))
    if not price.has_rates:
        yield "  no price of its own"
    for tier in price.tiers:
        multiplier = [] if tier.multiplier is None else [f"{tier.multiplier:f} times the rates for tokens"]
        yield f"  {tier.conditions.text}: {', '.join([*_rates(tier, currency), *multiplier])}"
    if price.same_as:
        yield f"  the same model as {price.same_as}"
    if price.context_window:
        yield f"  context window: {price.context_window:,} tokens"
    if price.capabilities:
        yield f"  capabilities: {', '.join(price.capabilities)}"


def _rates(holder: Price | Tier, currency: str) -> list[str]:
    return [f"{rate:f} {currency} a {_unit(name)}" for name, rate in rates_in(holder).items()]


def _unit(rate: str) -> str:
    meter = meter_of(rate)
    words = meter.replace("cache_write", "cache-write").replace("_", " ")
    return "second" if meter == SECONDS else f"{rate.split('_')[1]} {words}"
