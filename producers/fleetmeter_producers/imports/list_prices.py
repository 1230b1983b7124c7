"""Cloud providers' list prices, from the data that ships inside `genai-prices`. Nothing is fetched."""

from dataclasses import dataclass
from datetime import UTC, datetime, time
from decimal import Decimal
from typing import Any

from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.types import ConditionalPrice, ModelPrice, StartDateConstraint, TieredPrices, TimeOfDateConstraint

from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.prices import TOKEN_RATES, Tier
from fleetmeter_core.price_book import Scope
from fleetmeter_core.price_changes import PriceChange

LIST_CURRENCY = "USD"

_LIST_NAMES = dict(zip(TOKEN_RATES, ("input_mtok", "cache_read_mtok", "cache_write_mtok", "output_mtok"), strict=True))


class NotListed(Exception):
    """Says why a model has no list price that Fleetmeter can charge."""


@dataclass(frozen=True)
class ListPrices:
    """One model's list prices from a date on."""

    changes: list[PriceChange]
    # What the list charges for that a call's event does not count.
    left_out: list[str]


def list_prices(scope: Scope, listed_provider: str, start: datetime | None, now: datetime) -> ListPrices:
    providers = get_snapshot().providers
    provider = find_provider_by_id(providers, listed_provider)
    if provider is None:
        raise NotListed(f"the list has no provider {listed_provider}; name the one that it is with --listed-as")
    model = provider.find_model(scope.model.lower(), all_providers=providers)
    if model is None:
        raise NotListed(f"the list has no such model of {provider.name}")
    history = model.prices if isinstance(model.prices, list) else [ConditionalPrice(prices=model.prices)]
    dates = [price.constraint.start_date for price in history if isinstance(price.constraint, StartDateConstraint)]
    midnights = {datetime.combine(day, time(), UTC) for day in dates}
    later = sorted(midnight for midnight in midnights if midnight > (start or now))
    changes, left_out = [], set()
    for at in (start, *later):
        prices = _in_force(history, at or now)
        stated = _rates(prices) | ({"context_window": model.context_window} if model.context_window else {})
        changes.append(PriceChange(scope, at, stated))
        left_out |= {name for name, rate in vars(prices).items() if rate and name not in _LIST_NAMES.values()}
    return ListPrices(changes, sorted(left_out))


def _in_force(history: list[ConditionalPrice], at: datetime) -> ModelPrice:
    for price in reversed(history):
        if isinstance(price.constraint, TimeOfDateConstraint):
            raise NotListed(f"on {at.date()} its list price depends on the time of day")
        if price.constraint is None or price.constraint.active(at):
            return price.prices
    return history[0].prices


def _rates(prices: ModelPrice) -> dict[str, Any]:
    listed = {name: getattr(prices, list_name) for name, list_name in _LIST_NAMES.items()}
    if all(rate is None for rate in listed.values()):
        if any(vars(prices).values()):
            raise NotListed("it is not priced by text tokens")
        # That is how the list says free.
        listed["per_million_input"] = Decimal(0)
    tiers: dict[int, dict[str, Decimal]] = {}
    for name, rate in listed.items():
        if isinstance(rate, TieredPrices):
            listed[name] = rate.base
            for tier in rate.tiers:
                tiers.setdefault(tier.start, {})[name] = _held_exactly(tier.price)
    return {
        "per_second": None,
        **{name: rate and _held_exactly(rate) for name, rate in listed.items()},
        "tiers": tuple(Tier(above_input_tokens=start, **tiers[start]) for start in sorted(tiers)),
    }


def _held_exactly(rate: Decimal) -> Decimal:
    """Some of the list's rates have been through a float."""
    return Decimal(f"{round(rate, MONEY_PLACES).normalize():f}")
