"""Cloud providers' list prices, from the data that ships inside `genai-prices`. Nothing is fetched."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from importlib.metadata import version
from typing import Any

from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.data_units import unit_data
from genai_prices.types import ModelPrice, PriceVariant, StartDateConstraint, TieredPrices, TimeOfDateConstraint

from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.prices import ALWAYS, RATES, Conditions, Tier
from fleetmeter_core.price_book import Scope
from fleetmeter_core.price_changes import PriceChange
from fleetmeter_core.quantities import CALLS, TOKEN_COUNTS, WHOLE_OF, rate_name, undated
from fleetmeter_core.tariff import STANDARD_TIERS
from fleetmeter_core.times import EPOCH

LIST_CURRENCY = "USD"
LIST_NAME = "genai-prices"
LIST_VERSION = version(LIST_NAME)

# The list's names for what a call counts, where they are not the call's own.
_METERS = {
    "cache_read_tokens": "cached_tokens",
    "cache_audio_read_tokens": "cached_audio_tokens",
    "cache_image_read_tokens": "cached_image_tokens",
    "input_audio_seconds": "audio_seconds",
    "storage_searches": "file_searches",
    "social_searches": "x_searches",
    "requests": CALLS,
}
_UNITS = {unit.get("price_key", name): (_METERS.get(name, name), unit["per"]) for name, unit in unit_data.items()}
_TOKEN_METERS = (*TOKEN_COUNTS, *WHOLE_OF, "output_citation_tokens")
# The list tells these apart, where a call has one service tier.
_SERVICE_OPTIONS = ("service_tier", "speed", "processing")
# The list cannot give a window a first date or weekdays, and has these only in its comments. For the windows of
# DeepSeek's peak hours: from each date on, the days on which they hold.
_DEEPSEEK_PEAKS = ("01:00-04:00", "06:00-10:00")
_DEEPSEEK_PEAK_DAYS = {date(2026, 8, 17): "", date(2026, 8, 23): "Mon-Fri "}


class NotListed(Exception):
    """Says why a model has no list price."""


class ListedModel:
    def __init__(self, listed_provider: str, model: str) -> None:
        providers = get_snapshot().providers
        provider = find_provider_by_id(providers, listed_provider)
        if provider is None:
            raise NotListed(f"the list has no provider {listed_provider}; name the one that it is with --listed-as")
        found = provider.find_model(model.lower(), all_providers=providers)
        if found is None:
            raise NotListed(
                f"the list has no such model of {provider.name}; if it is a deployment, add --same-as MODEL"
            )
        self._model = found
        # A reseller's models may be listed by their maker alone, whose service tiers are not the reseller's.
        self._variants = (found.price_variants or []) if any(found is own for own in provider.models) else []
        dated = found.prices if isinstance(found.prices, list) else []
        self._constraints = [price.constraint for price in dated] + [variant.constraint for variant in self._variants]
        self._windows = [rule for rule in self._constraints if isinstance(rule, TimeOfDateConstraint)]
        self._peaks = [each for each in self._windows if provider.id == "deepseek" and _hours(each) in _DEEPSEEK_PEAKS]
        # The model's dated snapshots that the list prices apart from it.
        sources = (provider, *(other for other in providers if other.id in (provider.fallback_model_providers or ())))
        names = (other.id for source in sources for other in source.models if other is not found)
        self.snapshots = sorted({name for name in names if name != model.lower() == undated(name)})
        # What the list charges for that no call counts.
        self.left_out: set[str] = set()

    def changes(self, scope: Scope, start: datetime | None, now: datetime) -> list[PriceChange]:
        dates = {rule.start_date for rule in self._constraints if isinstance(rule, StartDateConstraint)}
        dates.update(_DEEPSEEK_PEAK_DAYS if self._peaks else ())
        later = sorted(at for day in dates if (at := datetime.combine(day, time(), UTC)) > (start or now))
        described = {"context_window": self._model.context_window} if self._model.context_window else {}
        return [PriceChange(scope, at, self.rates_on(at or now) | described) for at in (start, *later)]

    def rates_on(self, day: datetime) -> dict[str, Any]:
        """All the fields of a price that say what it charges."""
        rates: dict[Conditions, dict[str, Decimal]] = defaultdict(dict)
        for conditions, prices in self._prices_on(day):
            for name, length, rate in self._rates(prices):
                rates[conditions._replace(above_input_tokens=length)][name] = rate
        # No rate at all is how the list says free.
        base = rates.pop(ALWAYS, None) or dict.fromkeys(("per_million_input", "per_million_output"), Decimal(0))
        in_order = sorted(rates, key=lambda conditions: conditions.rank)
        tiers = tuple(Tier(**conditions._asdict(), **_fields(rates[conditions])) for conditions in in_order)
        return (
            dict.fromkeys(RATES) | _fields(base) | {"tiers": tiers, "currency": LIST_CURRENCY, "listed_in": LIST_NAME}
        )

    def _prices_on(self, day: datetime) -> Iterator[tuple[Conditions, ModelPrice]]:
        midnight = datetime.combine(day.astimezone(UTC), time(), UTC)
        minutes = (midnight + timedelta(minutes=minute) for minute in range(24 * 60))
        usual_time = next((at for at in minutes if not any(window.active(at) for window in self._windows)), midnight)
        yield ALWAYS, (usual := self._model.get_prices(usual_time))
        peak_days = [days for since, days in _DEEPSEEK_PEAK_DAYS.items() if since <= midnight.date()][-1:]
        for window in self._windows:
            if (prices := self._model.get_prices(_on(midnight, window.start_time))) != usual:
                for days in peak_days if window in self._peaks else [""]:
                    yield Conditions(hours=days + _hours(window)), prices
        for variant in self._variants:
            if (variant.constraint is None or variant.constraint.active(usual_time)) and (tier := self._tier(variant)):
                # Several variants may set a rate, and the list knows which of them holds.
                chosen = vars(self._model.get_prices(usual_time, variant.when))
                own = {key: chosen[key] for key, rate in vars(variant.prices).items() if rate is not None}
                yield Conditions(service_tier=tier), ModelPrice(**own)

    def _tier(self, variant: PriceVariant) -> str | None:
        (option, value), *others = variant.when.items()
        if others or option not in _SERVICE_OPTIONS:
            self.left_out |= {f"{option} {value}" for option, value in variant.when.items()}
            return None
        return None if value in STANDARD_TIERS else value

    def _rates(self, prices: ModelPrice) -> Iterator[tuple[str, int | None, Decimal]]:
        """Each rate's name, the length of prompt above which it holds, and its amount."""
        for key, listed in vars(prices).items():
            meter, per = _UNITS.get(key, (key, 0))
            if listed is None:
                continue
            if not per or (meter.endswith("_tokens") and meter not in _TOKEN_METERS):
                self.left_out.add(meter)
                continue
            steps: list[tuple[int | None, Decimal]] = [(None, listed)]
            if isinstance(listed, TieredPrices):
                steps = [(None, listed.base), *((tier.start, tier.price) for tier in listed.tiers)]
            units = 1_000_000 if meter.endswith("_tokens") else 1000
            yield from ((rate_name(meter), length, _held_exactly(rate * units / per)) for length, rate in steps)


def _hours(window: TimeOfDateConstraint) -> str:
    return f"{_on(EPOCH, window.start_time):%H:%M}-{_on(EPOCH, window.end_time):%H:%M}"


def _on(midnight: datetime, clock: time) -> datetime:
    """A time of the list's day, in UTC."""
    utc = datetime.combine(midnight, clock, clock.tzinfo or UTC).astimezone(UTC)
    return datetime.combine(midnight, utc.timetz())


def _fields(rates: dict[str, Decimal]) -> dict[str, Any]:
    others = {name: rate for name, rate in sorted(rates.items()) if name not in RATES}
    return {name: rate for name, rate in rates.items() if name in RATES} | {"other_rates": others}


def _held_exactly(rate: Decimal) -> Decimal:
    """Some of the list's rates have been through a float."""
    return Decimal(f"{round(rate, MONEY_PLACES).normalize():f}")
