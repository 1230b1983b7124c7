"""Which price applies to a call, and what the call then costs.

Costs are whole picos, the 10^-12 part of the currency's unit, so that no float ever holds money.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.prices import TOKEN_RATES, Price
from fleetmeter_core.events.traffic import LOCAL_PROVIDER, UNSERVED_OUTCOMES, Call
from fleetmeter_core.history import record_at, timelines

MILLION = 1_000_000

# A whole number for one call, or an array of them for a batch: the arithmetic is the same.
Whole = Any


class Quantities(NamedTuple):
    """What a call is charged for. What was not measured is 0 here."""

    microseconds: Whole
    plain_input_tokens: Whole
    cached_tokens: Whole
    cache_write_tokens: Whole
    output_tokens: Whole


class Rates(NamedTuple):
    """Picos for a million of each of the `Quantities`, in their order."""

    per_second: Whole
    per_million_input: Whole
    per_million_cached: Whole
    per_million_cache_write: Whole
    per_million_output: Whole


def to_picos(amount: Decimal) -> int:
    return int(amount.scaleb(MONEY_PLACES))


def from_picos(picos: int) -> Decimal:
    return Decimal(f"{picos}E-{MONEY_PLACES}")


def cost_picos(quantities: Quantities, rates: Rates) -> Whole:
    """Each quantity times its rate, rounded half up once. Rates are split so that arrays stay within 64 bits."""
    picos = sum(quantity * (rate // MILLION) for quantity, rate in zip(quantities, rates, strict=True))
    millionths = sum(quantity * (rate % MILLION) for quantity, rate in zip(quantities, rates, strict=True))
    return picos + (millionths + MILLION // 2) // MILLION


def rates_for(price: Price, input_tokens: int) -> Rates:
    """The rates for a prompt of this length. Cached and cache-write tokens without a rate cost the input rate."""
    amounts = [getattr(price, name) for name in TOKEN_RATES]
    for tier in sorted(price.tiers, key=lambda tier: tier.above_input_tokens):
        if input_tokens > tier.above_input_tokens:
            own = [getattr(tier, name) for name in TOKEN_RATES]
            amounts = [below if rate is None else rate for rate, below in zip(own, amounts, strict=True)]
    plain, cached, written, output = amounts
    ordered = (price.per_second, plain, plain if cached is None else cached, plain if written is None else written)
    return Rates(*(to_picos(amount or Decimal(0)) for amount in (*ordered, output)))


class Scope(NamedTuple):
    provider: str
    model: str
    tenant: str | None = None
    node: str | None = None

    @property
    def text(self) -> str:
        tenant, node = f" for {self.tenant}" * bool(self.tenant), f" on {self.node}" * bool(self.node)
        return f"{self.provider}/{self.model}{tenant}{node}"


class PriceBook:
    def __init__(self, prices: Iterable[Price]) -> None:
        self.histories = {Scope(*subject): timeline for subject, timeline in timelines(prices).items()}

    def record_at(self, scope: Scope, at: datetime) -> Price | None:
        """The record of exactly this scope that holds at `at`, with or without rates."""
        return record_at(self.histories.get(scope, []), at)

    def price_at(self, scope: Scope, at: datetime) -> Price | None:
        """The most specific price wins: tenant and node, tenant, node, neither."""
        records = (self.record_at(wider, at) for wider in _widening(scope))
        return next((price for price in records if price is not None and price.has_rates), None)

    def changes(self, scope: Scope) -> list[datetime]:
        """The times at which `price_at` may change its answer for this scope, in order."""
        return sorted({price.valid_from for wider in _widening(scope) for price in self.histories.get(wider, [])})

    def cost_of(self, call: Call) -> Decimal | None:
        """None for a remote call that has no price."""
        if call.outcome in UNSERVED_OUTCOMES:
            return from_picos(0)
        price = self.price_at(Scope(call.provider, call.model, call.tenant, call.node), call.ended_at)
        if price is None:
            return from_picos(0) if is_local(call) else None
        return from_picos(cost_picos(_quantities(call), rates_for(price, call.input_tokens or 0)))


def is_local(call: Call) -> bool:
    if call.locality is None:
        return call.provider == LOCAL_PROVIDER and call.credential is None
    return call.locality == "local"


def _quantities(call: Call) -> Quantities:
    microseconds = (call.ended_at - (call.sent_at or call.ended_at)) // timedelta(microseconds=1)
    cached, written = call.cached_tokens or 0, call.cache_write_tokens or 0
    plain = max((call.input_tokens or 0) - cached - written, 0)
    return Quantities(microseconds, plain, cached, written, call.output_tokens or 0)


def _widening(scope: Scope) -> tuple[Scope, ...]:
    provider, model, tenant, node = scope
    return scope, Scope(provider, model, tenant), Scope(provider, model, None, node), Scope(provider, model)
