"""Prices as people type and read them."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal, InvalidOperation

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.control import check_amount
from fleetmeter_core.events.prices import RATES, Price, Tier
from fleetmeter_core.price_book import Scope
from fleetmeter_core.settings import Settings
from fleetmeter_core.text import money_text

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


def signed_money(change: Decimal, settings: Settings) -> str:
    return f"{money_text(change, signed=True)} {settings.billing.currency}"


def time_text(time: datetime, settings: Settings) -> str:
    return f"{time.astimezone(settings.billing.zone):%Y-%m-%d %H:%M:%S %Z}".replace(" 00:00:00", "")


def scope_text(scope: Scope) -> str:
    tenant, node = f" for {scope.tenant}" * bool(scope.tenant), f" on {scope.node}" * bool(scope.node)
    return f"{scope.provider}/{scope.model}{tenant}{node}"


def record_lines(price: Price, settings: Settings) -> Iterator[str]:
    """All that a record says, indented to stand below its name."""
    currency = settings.billing.currency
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
