import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

import msgspec

from fleetmeter_core.events.control import ControlEvent, check_amount
from fleetmeter_core.events.fields import Name, Time, Tokens
from fleetmeter_core.events.finance import Currency
from fleetmeter_core.quantities import check_rate_name

TOKEN_RATES = ("per_million_input", "per_million_cached", "per_million_cache_write", "per_million_output")
RATES = ("per_second", *TOKEN_RATES)

DAY_MINUTES = 24 * 60
WEEK_MINUTES = 7 * DAY_MINUTES
# Weeks are counted from the Unix epoch, which was a Thursday.
_DAYS = ("Thu", "Fri", "Sat", "Sun", "Mon", "Tue", "Wed")
_DAY, _CLOCK = f"({'|'.join(_DAYS)})", r"([01]\d|2[0-3]):([0-5]\d)"
_HOURS = re.compile(rf"(?:{_DAY}(?:-{_DAY})? )?{_CLOCK}-{_CLOCK}")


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
    # In UTC, such as 16:30-00:30 for each day, or Mon-Fri 01:00-04:00.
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
            spans_of(self.hours)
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


def spans_of(hours: str) -> list[tuple[int, int]]:
    """For each day of a range such as Mon-Fri 16:30-00:30, the minute of the week when it starts, and its length."""
    if found := _HOURS.fullmatch(hours):
        start, end = int(found[3]) * 60 + int(found[4]), int(found[5]) * 60 + int(found[6])
    if not found or (start == end and not found[1]):
        raise ValueError(f"hours must be such as 16:30-00:30 or Mon-Fri 01:00-04:00, not {hours[:40]!r}")
    first, last = _DAYS.index(found[1] or _DAYS[0]), _DAYS.index(found[2] or found[1] or _DAYS[-1])
    days = ((first + later) % 7 for later in range((last - first) % 7 + 1))
    return [(day * DAY_MINUTES + start, (end - start) % DAY_MINUTES or DAY_MINUTES) for day in days]


def turns_of(tiers: Iterable[Tier]) -> set[int]:
    """The minutes of the week at which any of the tiers starts or ends."""
    spans = (span for hours in {tier.hours for tier in tiers} if hours for span in spans_of(hours))
    return {minute % WEEK_MINUTES for start, length in spans for minute in (start, start + length)}


def _check_rates(holder: Price | Tier) -> None:
    for name in holder.other_rates or ():
        check_rate_name(name)
        if name in RATES:
            raise ValueError(f"{name} has a field of its own, and is not one of other_rates")
    for name, rate in rates_in(holder).items():
        check_amount(name, rate)
