from decimal import Decimal

import msgspec

from fleetmeter_core.events.control import ControlEvent, check_amount
from fleetmeter_core.events.fields import Name, Time, Tokens

TOKEN_RATES = ("per_million_input", "per_million_cached", "per_million_cache_write", "per_million_output")
RATES = ("per_second", *TOKEN_RATES)


class Tier(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """Rates for all the tokens of a call whose prompt is longer than `above_input_tokens`.

    A rate that is left out stays as it is in the tier below.
    """

    above_input_tokens: Tokens
    per_million_input: Decimal | None = None
    per_million_cached: Decimal | None = None
    per_million_cache_write: Decimal | None = None
    per_million_output: Decimal | None = None

    def __post_init__(self) -> None:
        for rate in TOKEN_RATES:
            check_amount(rate, getattr(self, rate))


class Price(ControlEvent, tag="price", kw_only=True):
    """A model's whole record in one scope from `valid_from` on. One with no rate describes it and prices nothing."""

    subject_fields = ("provider", "model", "tenant", "node")
    unaudited_fields = ("kept",)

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
    tiers: tuple[Tier, ...] = ()
    capabilities: tuple[Name, ...] = ()
    context_window: Tokens | None = None
    # The fields that nobody stated for this date. A correction of the record before this one changes them too.
    kept: tuple[Name, ...] = ()

    def __post_init__(self) -> None:
        for rate in RATES:
            check_amount(rate, getattr(self, rate))

    @property
    def has_rates(self) -> bool:
        return any(getattr(self, rate) is not None for rate in RATES)
