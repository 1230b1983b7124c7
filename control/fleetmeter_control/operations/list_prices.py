"""Which list prices to adopt, for which models and from when."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any

from fleetmeter_control.operation import FINANCE, When, operation, time_of
from fleetmeter_control.operations.prices import PricesSet, check_convertible, set_prices
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.errors import NotFound
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.events.prices import Price, rates_in
from fleetmeter_core.history import periods
from fleetmeter_core.price_book import PriceBook, Scope
from fleetmeter_core.price_changes import PriceChange
from fleetmeter_core.quantities import meter_of
from fleetmeter_core.tariff import AT_WIDER_RATE
from fleetmeter_warehouse.reports.prices import Gap, price_gaps
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.reader import Database, Reader
lazy from fleetmeter_producers.imports import list_prices


@operation("POST /v1/prices/adopt", roles=FINANCE, dry_runs=True)
def adopt_list_prices(
    writer: LedgerWriter,
    *,
    provider: Name | None = None,
    models: tuple[Name, ...] = (),
    listed_as: Annotated[Name | None, doc("The list's name for the provider")] = None,
    same_as: Annotated[Name | None, doc("The model that these deployments run")] = None,
    from_: When | None = None,
) -> PricesSet:
    """Adopt cloud providers' list prices.

    Models that are named get list prices or an error. Without any, list prices only fill gaps.
    """
    if not provider and (listed_as or models):
        raise BadParameter("provider", "it is needed where models or the list's name for it are given.")
    if same_as and not models:
        raise BadParameter("same_as", "name the deployment that runs this model.")
    book = writer.snapshot.price_book
    check_convertible(book, list_prices.LIST_CURRENCY)
    adoption = _Adoption(book, listed_as, time_of("from", from_, writer.snapshot.billing))
    gaps = _gaps(writer, provider)
    for model in models:
        adoption.adopt_named(Scope(provider or "", model), same_as, gaps)
    for gap in () if models else gaps:
        adoption.fill(gap)
    done = set_prices(writer, adoption.changes) if adoption.changes else PricesSet([])
    done.notes += adoption.notes
    if adoption.changes:
        done.notes.append(f"These are the list prices in {list_prices.LIST_NAME} {list_prices.LIST_VERSION}.")
    if not writer.dry_run:
        left = [gap for gap in _gaps(writer, provider) if not models or gap.scope.model in models]
        done.notes += dict.fromkeys(filter(None, (gap.cause(writer.snapshot.price_book) for gap in left)))
    if not (gaps or models):
        done.notes.append("No call lacks a price. To adopt one beforehand: fleetmeter prices adopt PROVIDER MODEL")
    return done


def _gaps(writer: LedgerWriter, provider: str | None) -> list[Gap]:
    with Reader(Database(writer.ledger)) as reader:
        return [gap for gap in price_gaps(reader) if provider in (None, gap.scope.provider)]


class _Adoption:
    def __init__(self, book: PriceBook, listed_as: str | None, start: datetime | None) -> None:
        self._book, self._listed_as, self._start = book, listed_as, start
        self._now = datetime.now(UTC)
        self._seen: set[Scope] = set()
        self.changes: list[PriceChange] = []
        self.notes: list[str] = []

    def adopt_named(self, scope: Scope, same_as: str | None, gaps: list[Gap]) -> None:
        days = (gap.first_day.astimezone(UTC) for gap in gaps if gap.concerns(scope))
        start = self._start or min(days, default=None)
        served = {gap.served_model for gap in gaps if gap.scope == scope} - {None}
        same_as = same_as or self._meant_by(scope)
        if not same_as and len(served) == 1 and not self._is_listed(scope):
            same_as = served.pop()
        try:
            self._adopt(scope._replace(model=same_as or scope.model), start, gaps_only=False)
        except list_prices.NotListed as reason:
            raise NotFound(f"{scope.provider}/{same_as or scope.model} has no list price: {reason}.") from None
        if same_as:
            self.changes.append(PriceChange(scope, start, {"same_as": same_as}))

    def fill(self, gap: Gap) -> None:
        """Gaps come oldest first, so each model is adopted from its first."""
        scope, start = gap.scope, self._start or gap.first_day.astimezone(UTC)
        meant = scope._replace(model=self._meant_by(scope) or scope.model)
        served = scope._replace(model=gap.served_model or meant.model)
        advisors = [scope._replace(model=gap.advisor_model)] if gap.advisor_model else []
        # A budget is checked before any reply names the model, so the name that is asked for needs a price too.
        if served != meant and not self._is_listed(meant) and self._is_listed(served):
            if scope not in self._seen:
                self.changes.append(PriceChange(scope, start, {"same_as": served.model}))
            self._seen.add(scope)
        for wanted in dict.fromkeys((served, meant, *advisors)):
            try:
                self._adopt(wanted, start, gaps_only=True)
            except list_prices.NotListed as reason:
                if wanted in advisors or not (self._is_listed(served) or self._is_listed(meant)):
                    self.notes.append(f"{wanted.text} stays without a price: {reason}.")

    def _adopt(self, scope: Scope, start: datetime | None, *, gaps_only: bool) -> None:
        if scope in self._seen:
            return
        self._seen.add(scope)
        listed = self._listed(scope)
        own = [(price, until) for price, until in periods(self._book.histories.get(scope, [])) if price.has_rates]
        self.changes += [
            replace(change, fills_gap=gaps_only)
            for change in listed.changes(scope, start, self._now)
            if not (gaps_only and any(price.valid_from <= (change.valid_from or self._now) for price, _ in own))
        ]
        for price, until in own if gaps_only else ():
            # Rates in two currencies cannot be in one record.
            is_in_reach = (price.currency or self._book.currency) == list_prices.LIST_CURRENCY
            if is_in_reach and (until is None or until > (start or self._now)):
                self.changes += _completion(scope, price, listed.rates_on(min(until or self._now, self._now)))
        if listed.left_out:
            self.notes.append(f"{scope.text}: calls do not tell these apart: {', '.join(sorted(listed.left_out))}.")
        # A price covers its model's snapshots, so those that cost something else need their own.
        for snapshot in listed.snapshots:
            self._adopt(scope._replace(model=snapshot), start, gaps_only=True)

    def _meant_by(self, scope: Scope) -> str | None:
        record = self._book.record_at(scope, self._now)
        return record.same_as if record else None

    def _listed(self, scope: Scope) -> list_prices.ListedModel:
        return list_prices.ListedModel(self._listed_as or scope.provider, scope.model)

    def _is_listed(self, scope: Scope) -> bool:
        try:
            self._listed(scope)
        except list_prices.NotListed:
            return False
        return True


def _completion(scope: Scope, price: Price, listed: dict[str, Any]) -> Iterator[PriceChange]:
    """Adds to a price just those listed rates and service tiers for want of which a call would have no cost."""
    base = {name: listed[name] for name in ("per_million_input", "per_million_output") if price.layered}
    lacking = {
        name: rate
        for name, rate in (base | listed["other_rates"]).items()
        if rate is not None and name not in rates_in(price) and meter_of(name) not in (*AT_WIDER_RATE, "calls")
    }
    known = {tier.service_tier for tier in price.tiers} | {None}
    tiers = tuple(tier for tier in listed["tiers"] if tier.service_tier not in known)
    if (lacking or tiers) and rates_in(price).keys() - {"per_second", "per_thousand_calls"}:
        same = {"layered": price.layered, "listed_in": price.listed_in, "currency": listed["currency"]}
        stated = {"other_rates": price.other_rates or {}, **lacking, **same, "tiers": (*price.tiers, *tiers)}
        yield PriceChange(scope, price.valid_from, stated, fills_gap=True)
