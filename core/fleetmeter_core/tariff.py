"""The rates that several layers of prices give one call, and what it then costs.

Costs are whole picos, the 10^-12 part of the currency's unit, so that no float ever holds money.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.prices import ALWAYS, WEEK_MINUTES, Conditions, Price, rates_in, spans_of
from fleetmeter_core.quantities import CALLS, SECONDS, TOKEN_COUNTS, WHOLE_OF, Whole, meter_of
from fleetmeter_core.times import EPOCH

MILLION = 1_000_000
PICOS_PER_UNIT: int = 10**MONEY_PLACES
# In place of a rate. A call that has any of that meter has no cost.
NO_RATE = -1

# What providers call the service, and the region, that a request gets if it chooses none.
STANDARD_TIERS = (None, "default", "standard", "standard_only", "auto", "on_demand")
STANDARD_REGIONS = (None, "global", "not_available")

_MINUTE = timedelta(minutes=1)
_WIDER = WHOLE_OF | {"cached_tokens": "input_tokens", "cache_write_tokens": "input_tokens"}
# Without a rate of their own, these cost what the count that includes them does.
AT_WIDER_RATE = frozenset(
    ("cached_tokens", "cache_write_tokens", "cached_image_tokens", "input_image_tokens", "input_video_tokens")
)
# A public list has a rate for these wherever it differs. A price set by hand may just have forgotten them.
_AT_WIDER_RATE_IF_LISTED = frozenset(("input_audio_tokens", "cached_audio_tokens"))


class Circumstances(NamedTuple):
    """All that a call's rates depend on, besides its scope."""

    at: datetime
    prompt_tokens: int = 0
    service_tier: str | None = None
    region: str | None = None
    served_model: str | None = None
    is_local: bool = False
    # It succeeded, and has none of the further quantities.
    lacks_quantities: bool = False
    # If not that of `at`: calls of many weeks are added up by their time of the week.
    minute_of_week: int | None = None

    @property
    def minute(self) -> int:
        if self.minute_of_week is None:
            return (self.at - EPOCH) // _MINUTE % WEEK_MINUTES
        return self.minute_of_week


class Layer(NamedTuple):
    price: Price
    # Picos of the books' currency for one unit of the price's. None if no exchange rate holds.
    exchange_picos: int | None


class Tariff:
    """Of layers that set the same rate under the same conditions, the first wins."""

    def __init__(self, layers: Sequence[Layer], call: Circumstances) -> None:
        self.valid_from = max((layer.price.valid_from for layer in layers), default=EPOCH)
        self.by_hand = any(not layer.price.listed_in for layer in layers)
        self._listed = any(layer.price.listed_in for layer in layers)
        rates: dict[Conditions, dict[str, int]] = {}
        multipliers: dict[Conditions, Decimal] = {}
        for price, exchange_picos in reversed(layers):
            rates.setdefault(ALWAYS, {}).update(_in_picos(rates_in(price), exchange_picos))
            for tier in price.tiers:
                if _meets(call, conditions := tier.conditions):
                    rates.setdefault(conditions, {}).update(_in_picos(rates_in(tier), exchange_picos))
                    if tier.multiplier is not None:
                        multipliers[conditions] = tier.multiplier
        met = sorted(rates, key=lambda conditions: conditions.rank)
        self._rates = {meter: rate for conditions in met for meter, rate in rates[conditions].items()}
        self._multipliers = [to_picos(multipliers[conditions]) for conditions in met if conditions in multipliers]
        # A local model's tokens, and those of a model that is rented by the second, cost only what has been set.
        self._lacks_nothing = call.is_local or self._rates.keys() == {SECONDS}
        # A model that is billed only by something like seconds of audio is not free where those were not counted.
        if (
            call.lacks_quantities
            and not call.is_local
            and self._rates.keys().isdisjoint((SECONDS, CALLS, *TOKEN_COUNTS))
        ):
            self._rates[CALLS] = NO_RATE
        self._stands_alone = any(not layer.price.layered for layer in layers[-1:])
        # What the call chose, and no price has rates for.
        self.unknown_options: list[str] = []
        if not (self._lacks_nothing or call.service_tier in STANDARD_TIERS or any(c.service_tier for c in met)):
            self.unknown_options.append(f"service tier {call.service_tier}")
        if not (self._lacks_nothing or call.region in STANDARD_REGIONS or any(c.region for c in met)):
            self.unknown_options.append(f"region {call.region}")

    def rate(self, meter: str) -> int:
        """Picos for a million of the meter's units, or NO_RATE."""
        if self.unknown_options:
            return NO_RATE
        if (rate := self._rates.get(meter)) is None:
            return self._rate_if_unset(meter)
        if rate != NO_RATE and meter.endswith("_tokens"):
            for multiplier in self._multipliers:
                rate = times(rate, multiplier)
        return rate

    def _rate_if_unset(self, meter: str) -> int:
        if meter in _WIDER and (
            meter in AT_WIDER_RATE or self._lacks_nothing or (self._listed and meter in _AT_WIDER_RATE_IF_LISTED)
        ):
            return self.rate(_WIDER[meter])
        # A fee for each call may be all that a model costs.
        is_free = meter in TOKEN_COUNTS and (self._stands_alone or self._rates.keys() <= {SECONDS, CALLS})
        return 0 if is_free or self._lacks_nothing or meter in (SECONDS, CALLS) else NO_RATE


class PartialTariff(Tariff):
    """Charges what has a rate. An unknown option is served as standard, and tokens cost what their whole does."""

    def __init__(self, layers: Sequence[Layer], call: Circumstances) -> None:
        super().__init__(layers, call)
        self.unknown_options, self._lacks_nothing = [], True

    def rate(self, meter: str) -> int:
        return max(super().rate(meter), 0)


def charge(quantities: Mapping[str, Whole], rates: Mapping[str, Whole]) -> tuple[Whole, Whole]:
    """Each meter's quantity times its rate, rounded half up once, and whether any that was used has no rate."""
    picos = millionths = 0
    unrated = False
    for meter, quantity in quantities.items():
        rate = rates[meter]
        unrated = unrated | ((rate == NO_RATE) & (quantity > 0))
        # The rate is split so that arrays stay within 64 bits.
        picos = picos + quantity * (rate // MILLION)
        millionths = millionths + quantity * (rate % MILLION)
    return picos + (millionths + MILLION // 2) // MILLION, unrated


def times(picos: Whole, factor_picos: Whole) -> Whole:
    """Rounded half up."""
    return (picos * factor_picos + PICOS_PER_UNIT // 2) // PICOS_PER_UNIT


def to_picos(amount: Decimal) -> int:
    return int(amount.scaleb(MONEY_PLACES))


def from_picos(picos: int) -> Decimal:
    return Decimal(f"{picos}E-{MONEY_PLACES}")


def _in_picos(rates: Mapping[str, Decimal], exchange_picos: int | None) -> dict[str, int]:
    return {
        meter_of(name): NO_RATE
        if exchange_picos is None
        else times(to_picos(rate) * (1000 if name.startswith("per_thousand") else 1), exchange_picos)
        for name, rate in rates.items()
    }


def _meets(call: Circumstances, conditions: Conditions) -> bool:
    service_tier, region, hours, length = conditions
    if service_tier not in (None, call.service_tier) or region not in (None, call.region):
        return False
    if length is not None and call.prompt_tokens <= length:
        return False
    return hours is None or any((call.minute - start) % WEEK_MINUTES < minutes for start, minutes in spans_of(hours))
