"""Which list prices to adopt, for which models and from when."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.price_book import Scope
from fleetmeter_core.price_changes import PriceChange
from fleetmeter_producers.imports.list_prices import LIST_CURRENCY, NotListed, list_prices
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.prices import first_unpriced_days
from fleetmeter_warehouse.reports.reader import Database, Reader


class Adoption:
    """Models that are named get list prices or an error. Without any, list prices only fill gaps."""

    def __init__(
        self,
        ledger: Ledger,
        provider: str | None,
        models: Sequence[str],
        listed_as: str | None,
        start: datetime | None,
    ) -> None:
        if (currency := ledger.snapshot().billing.currency) != LIST_CURRENCY:
            raise FleetmeterError(
                f"List prices are in {LIST_CURRENCY}, and the books are in {currency}. "
                "Convert them at your own rate, and use `fleetmeter prices import`."
            )
        self.changes: list[PriceChange] = []
        self.notes: list[str] = []
        with Reader(Database(ledger)) as reader:
            unpriced = first_unpriced_days(reader)
            self._book = reader.snapshot.price_book
        named = [Scope(provider, model) for model in models if provider]
        for scope in named or [scope for scope in unpriced if provider in (None, scope.provider)]:
            try:
                self._adopt(scope, listed_as or scope.provider, start or unpriced.get(scope), gaps_only=not named)
            except NotListed as reason:
                if named:
                    raise FleetmeterError(f"{scope.text} has no list price: {reason}.") from None
                self.notes.append(f"{scope.text} stays without a price: {reason}.")
        if self.changes:
            self.notes.append(f"These are the list prices in genai-prices {version('genai-prices')}.")
        elif not self.notes:
            self.notes.append("No call lacks a price. To adopt one beforehand: fleetmeter prices adopt PROVIDER MODEL")

    def _adopt(self, scope: Scope, listed_provider: str, start: datetime | None, *, gaps_only: bool) -> None:
        now = datetime.now(UTC)
        listed = list_prices(scope, listed_provider, start, now)
        own_starts = [price.valid_from for price in self._book.histories.get(scope, []) if price.has_rates]
        self.changes += [
            replace(change, fills_gap=gaps_only)
            for change in listed.changes
            if not (gaps_only and any(own <= (change.valid_from or now) for own in own_starts))
        ]
        if listed.left_out:
            self.notes.append(
                f"{scope.text}: calls do not count these, so they are not charged: {', '.join(listed.left_out)}."
            )
