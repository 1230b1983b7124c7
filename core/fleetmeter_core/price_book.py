"""Which prices apply to a call."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.prices import ExchangeRate, Price, rates_in, turns_of
from fleetmeter_core.events.traffic import LOCAL_PROVIDER, UNSERVED_OUTCOMES, Call
from fleetmeter_core.history import record_at, timelines
from fleetmeter_core.quantities import (
    ADVISOR,
    CALLS,
    SECONDS,
    TOKEN_COUNTS,
    Whole,
    advisors_counts,
    meter_of,
    meters,
    undated,
)
from fleetmeter_core.tariff import MILLION as MILLION
from fleetmeter_core.tariff import NO_RATE, PICOS_PER_UNIT, Circumstances, Layer, PartialTariff, Tariff, charge, times
from fleetmeter_core.tariff import from_picos as from_picos
from fleetmeter_core.tariff import to_picos as to_picos

# That of a reported cost which names none.
REPORTED_CURRENCY = "USD"
_TARIFFS_KEPT_MAX = 10_000


class Scope(NamedTuple):
    provider: str
    model: str
    tenant: str | None = None
    node: str | None = None

    @property
    def text(self) -> str:
        tenant, node = f" for {self.tenant}" * bool(self.tenant), f" on {self.node}" * bool(self.node)
        return f"{self.provider}/{self.model}{tenant}{node}"


class Breaks(NamedTuple):
    """Where any price's rates may change, in order. Between two of these, calls that are otherwise alike pay alike."""

    times: list[datetime]
    minutes_of_week: list[int]
    prompt_lengths: list[int]


class PriceBook:
    def __init__(
        self, prices: Iterable[Price], exchange_rates: Iterable[ExchangeRate] = (), currency: str = "USD"
    ) -> None:
        self.histories = {Scope(*subject): timeline for subject, timeline in timelines(prices).items()}
        self.currency = currency
        self._tariffs: dict[tuple[object, ...], Tariff | None] = {}
        self.exchange_rates: dict[str, list[ExchangeRate]] = {
            foreign: [record for record in timeline if record.rate]
            for (foreign,), timeline in timelines(exchange_rates).items()
        }

    def record_at(self, scope: Scope, at: datetime) -> Price | None:
        """The record of exactly this scope that holds at `at`, with or without rates."""
        return record_at(history, at) if (history := self.histories.get(scope)) else None

    def narrowed(self, scope: Scope) -> Scope:
        """Without a tenant or a node that no price names. It has the same prices, so one look-up serves many."""
        tenants, nodes = self._named
        provider, model, tenant, node = scope
        return Scope(provider, model, tenant if tenant in tenants else None, node if node in nodes else None)

    def price_at(self, scope: Scope, at: datetime) -> Price | None:
        """The most specific of the prices that apply."""
        return next(self.prices_at(scope, at), None)

    def prices_at(self, scope: Scope, at: datetime, served_model: str | None = None) -> Iterator[Price]:
        """Those that apply, the most specific first: for tenant and node, tenant, node, neither."""
        described = self.record_at(Scope(scope.provider, scope.model), at)
        own, served, meant = map(_names, (scope.model, served_model, described.same_as if described else None))
        provider, _, tenant, node = scope
        for narrowing in dict.fromkeys(((tenant, node), (tenant, None), (None, node), (None, None))):
            records = (self.record_at(Scope(provider, name, *narrowing), at) for name in (own | served | meant))
            prices = [price for price in records if price and price.has_rates]
            # What a person set goes first. A list knows a deployment best by the model that answered.
            prices.sort(key=lambda price: (True, price.model not in served) if price.listed_in else (False, False))
            for price in prices:
                if price.layered or price.model == scope.model:
                    yield price
                    if price.listed_in or not price.layered:
                        return

    def tariff(self, scope: Scope, call: Circumstances) -> Tariff | None:
        """Calls between the same breaks share one, since making it takes several times as long as a call's cost."""
        starts, minutes, lengths = self.breaks
        bands = (
            bisect_right(starts, call.at),
            bisect_right(minutes, call.minute),
            bisect_right(lengths, call.prompt_tokens),
        )
        key = (scope, *bands, call.service_tier, call.region, call.served_model, call.is_local, call.lacks_quantities)
        try:
            return self._tariffs[key]
        except KeyError:
            if len(self._tariffs) >= _TARIFFS_KEPT_MAX:
                self._tariffs.clear()
            tariff = self._tariffs[key] = self._new_tariff(scope, call)
            return tariff

    def _new_tariff(self, scope: Scope, call: Circumstances) -> Tariff | None:
        return Tariff(layers, call) if (layers := self._layers(scope, call)) else None

    def _layers(self, scope: Scope, call: Circumstances) -> list[Layer]:
        prices = self.prices_at(scope, call.at, call.served_model)
        return [Layer(price, self.exchange_picos(price.currency or self.currency, call.at)) for price in prices]

    def exchange_picos(self, currency: str, at: datetime) -> int | None:
        """What one unit of it is worth in the books, if a rate holds."""
        if currency == self.currency:
            return PICOS_PER_UNIT
        record = record_at(self.exchange_rates.get(currency, []), at)
        return to_picos(record.rate) if record and record.rate else None

    def cost_of(self, call: Call) -> Decimal | None:
        """None for a remote call that has no price, or that used something with no rate."""
        if call.outcome in UNSERVED_OUTCOMES:
            return from_picos(0)
        scope, counts = Scope(call.provider, call.model, call.tenant, call.node), _counts(call)
        length = call.input_tokens if call.summed_calls is None else call.prompt_tokens_min
        options = call.service_tier, call.region, call.served_model
        lacks_quantities = call.outcome == "ok" and not call.quantities
        circumstances = Circumstances(call.ended_at, length or 0, *options, is_local(call), lacks_quantities)
        tariff = self.tariff(scope, circumstances)
        # A row of a provider's cost export has nothing to price it by.
        lacks_tokens = call.input_tokens is None and call.output_tokens is None
        if call.reported_cost is not None and (lacks_tokens or goes_by_report(tariff)):
            exchange_picos = self.exchange_picos(call.reported_currency or REPORTED_CURRENCY, call.ended_at)
            reported = to_picos(round(call.reported_cost, MONEY_PLACES))
            return None if reported and not exchange_picos else from_picos(times(reported, exchange_picos or 0))
        parts = [(tariff, meters(own_counts(counts)))]
        if any((advice := advisors_counts(counts)).values()):
            advised = of_advisor(scope, circumstances, call.advisor_model, advice.get("input_tokens", 0))
            parts.append((self.tariff(*advised), meters(advice)))
        charges = [charge(used, rates_of(found, used, is_local=circumstances.is_local)) for found, used in parts]
        return None if any(unrated for _, unrated in charges) else from_picos(sum(picos for picos, _ in charges))

    def spend_of(self, call: Call) -> Decimal:
        """What a budget counts: the call's cost or, if it has none, what can be priced of it."""
        if (cost := self.cost_of(call)) is None:
            served_model = call.requested_model or call.served_model
            cost = self.partial.cost_of(replace(call, reported_cost=None, served_model=served_model))
        return cost or Decimal(0)

    @cached_property
    def partial(self) -> PartialPriceBook:
        return PartialPriceBook(self._prices(), chain.from_iterable(self.exchange_rates.values()), self.currency)

    @cached_property
    def breaks(self) -> Breaks:
        starts = {record.valid_from for history in self.exchange_rates.values() for record in history}
        starts |= {price.valid_from for price in self._prices()}
        tiers = [tier for price in self._prices() for tier in price.tiers]
        return Breaks(
            sorted(starts),
            sorted({0, *turns_of(tiers)}),
            sorted({0, *(tier.above_input_tokens + 1 for tier in tiers if tier.above_input_tokens is not None)}),
        )

    @cached_property
    def rated_meters(self) -> frozenset[str]:
        """Those that any price has a rate for."""
        names = {name for price in self._prices() for name in rates_in(price)}
        names |= {name for price in self._prices() for tier in price.tiers for name in rates_in(tier)}
        return frozenset(map(meter_of, names))

    @cached_property
    def _named(self) -> tuple[set[str | None], set[str | None]]:
        return {scope.tenant for scope in self.histories}, {scope.node for scope in self.histories}

    def _prices(self) -> Iterator[Price]:
        return chain.from_iterable(self.histories.values())


class PartialPriceBook(PriceBook):
    """For calls that have no cost. It charges whatever part of them has a rate."""

    def _new_tariff(self, scope: Scope, call: Circumstances) -> Tariff:
        return PartialTariff(self._layers(scope, call), call)


def goes_by_report(tariff: Tariff | None) -> bool:
    """A provider knows its own bill better than a public list does, but a price that a person set goes before both."""
    return tariff is None or not tariff.by_hand


def rates_of(tariff: Tariff | None, used: Iterable[str], *, is_local: bool) -> dict[str, int]:
    """Without a price a local model is free, and a remote call has no cost even if it counted nothing."""
    return {meter: tariff.rate(meter) for meter in used} if tariff else dict.fromkeys(used, 0 if is_local else NO_RATE)


def own_counts(counts: Mapping[str, Whole]) -> dict[str, Whole]:
    return {name: count for name, count in counts.items() if not name.startswith(ADVISOR)}


def of_advisor(scope: Scope, call: Circumstances, model: str | None, prompt_tokens: int) -> tuple[Scope, Circumstances]:
    """An advisor is billed as a call of its own. It shares a batch's discount, but not a faster tier."""
    service_tier = call.service_tier if call.service_tier == "batch" else None
    advised = call._replace(
        prompt_tokens=prompt_tokens, service_tier=service_tier, served_model=None, lacks_quantities=False
    )
    return scope._replace(model=model or ""), advised


def is_local(call: Call) -> bool:
    if call.locality is None:
        return call.provider == LOCAL_PROVIDER and call.credential is None
    return call.locality == "local"


def _counts(call: Call) -> dict[str, int]:
    microseconds = (call.ended_at - (call.sent_at or call.ended_at)) // timedelta(microseconds=1)
    tokens = {name: getattr(call, name) or 0 for name in TOKEN_COUNTS}
    return {**(call.quantities or {}), **tokens, SECONDS: microseconds, CALLS: call.summed_calls or 1}


def _names(model: str | None) -> dict[str, None]:
    """The names that a price for this model may be under, as an ordered set."""
    return dict.fromkeys((model, undated(model))) if model else {}
