import re
from decimal import Decimal
from typing import NamedTuple

import msgspec

from fleetmeter_core.events.control import ControlEvent, check_amount
from fleetmeter_core.events.fields import Name, Time, Tokens
from fleetmeter_core.events.finance import Currency
from fleetmeter_core.quantities import check_rate_name

TOKEN_RATES = ("per_million_input", "per_million_cached", "per_million_cache_write", "per_million_output")
RATES = ("per_second", *TOKEN_RATES)

_HOURS = re.compile(r"([01]\d|2[0-3]):([0-5]\d)-([01]\d|2[0-3]):([0-5]\d)")


class Conditions(NamedTuple):
    """What a call must meet for a tier to apply. Where two tiers set a rate, the earlier condition here wins."""

    service_tier: str | None = None
    region: str | None = None
    hours: str | None = None
    above_input_tokens: int | None = None

    @property
    def rank(self) -> tuple[bool, bool, bool, int, str]:
        length = -1 if self.above_input_tokens is None else self.above_input_tokens
        return bool(self.service_tier), bool(self.region), bool(self.hours), length, repr(self)

    @property
    def text(self) -> str:
        length = self.above_input_tokens
        words = (
            self.service_tier and f"service tier {self.service_tier}",
            self.region and f"region {self.region}",
            self.hours and f"{self.hours} UTC",
            length is not None and f"above {length:,} input tokens",
        )
        return ", ".join(word for word in words if word)


ALWAYS = Conditions()


class Tier(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Other rates for all the tokens of a call that meets its conditions. A rate that is left out stays as it is."""

    service_tier: Name | None = None
    region: Name | None = None
    # Each day in UTC, such as 16:30-00:30.
    hours: str | None = None
    above_input_tokens: Tokens | None = None
    per_million_input: Decimal | None = None
    per_million_cached: Decimal | None = None
    per_million_cache_write: Decimal | None = None
    per_million_output: Decimal | None = None
    other_rates: dict[str, Decimal] = {}
    # Of every rate for tokens.
    multiplier: Decimal | None = None

    def __post_init__(self) -> None:
        if self.conditions == ALWAYS:
            raise ValueError(f"a tier needs one of {', '.join(Conditions._fields)}")
        if self.hours is not None:
            minutes_of(self.hours)
        check_amount("multiplier", self.multiplier)
        _check_rates(self)

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.service_tier, self.region, self.hours, self.above_input_tokens)


class Price(ControlEvent, tag="price", kw_only=True):
    """A model's record in one scope from `valid_from` on. One with no rate describes it and prices nothing."""

    subject_fields = ("provider", "model", "tenant", "node")
    unaudited_fields = ("kept", "layered")

    provider: Name
    model: Name
    tenant: Name | None = None
    node: Name | None = None
    valid_from: Time
    per_second: Decimal | None = None
    per_million_input: Decimal | None = None
    per_million_cached: Decimal | None = None
    per_million_cache_write: Decimal | None = None
    per_million_output: Decimal | None = None
    # Those of further quantities, such as per_thousand_web_searches.
    other_rates: dict[str, Decimal] | None = None
    tiers: tuple[Tier, ...] = ()
    # Null is the books' own.
    currency: Currency | None = None
    # The public price list that it was adopted from. A cost that the provider reports goes before such a price.
    listed_in: Name | None = None
    # A layered price follows wider ones for the rates that it lacks, and covers its model's dated snapshots. Any
    # other stands alone, under exactly its name, and charges nothing for input or output that it has no rate for.
    layered: bool = False
    # For a deployment: the provider's model that it runs, and whose price it has.
    same_as: Name | None = None
    capabilities: tuple[Name, ...] = ()
    context_window: Tokens | None = None
    # The fields that nobody stated for this date. A correction of the record before this one changes them too.
    kept: tuple[Name, ...] = ()

    def __post_init__(self) -> None:
        _check_rates(self)

    @property
    def has_rates(self) -> bool:
        return bool(rates_in(self) or (self.layered and self.tiers))


class ExchangeRate(ControlEvent, tag="exchange_rate", kw_only=True):
    """What one unit of a currency is worth in the books' own, from `valid_from` until the next such record."""

    subject_fields = ("currency",)

    currency: Currency
    valid_from: Time
    # Null withdraws the record that had this `valid_from`, so that the one before goes on.
    rate: Decimal | None

    def __post_init__(self) -> None:
        check_amount("rate", self.rate)
        if self.rate == 0:
            raise ValueError("rate must be above 0")


def rates_in(holder: Price | Tier) -> dict[str, Decimal]:
    """Those that it sets, by name."""
    own = {name: rate for name in RATES if (rate := getattr(holder, name, None)) is not None}
    return own | holder.other_rates if holder.other_rates else own


def minutes_of(hours: str) -> tuple[int, int]:
    """The minutes of the day at which a range such as 16:30-00:30 starts and ends."""
    if not (found := _HOURS.fullmatch(hours)) or hours[:5] == hours[6:]:
        raise ValueError(f"hours must be a part of the day such as 16:30-00:30, not {hours[:40]!r}")
    return int(found[1]) * 60 + int(found[2]), int(found[3]) * 60 + int(found[4])


def _check_rates(holder: Price | Tier) -> None:
    for name in holder.other_rates or ():
        check_rate_name(name)
        if name in RATES:
            raise ValueError(f"{name} has a field of its own, and is not one of other_rates")
    for name, rate in rates_in(holder).items():
        check_amount(name, rate)
