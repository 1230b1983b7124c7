"""Setting prices, and what that did to the books."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

from msgspec import UNSET, UnsetType

from fleetmeter_control.operation import FINANCE, When, operation, time_of
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_control.upload import Upload
from fleetmeter_core.errors import Conflict
from fleetmeter_core.events.fields import Name, Tokens, doc
from fleetmeter_core.events.finance import Currency
from fleetmeter_core.events.prices import Conditions, Price
from fleetmeter_core.price_book import PriceBook, Scope
from fleetmeter_core.price_changes import PriceChange, charges_alike, records_for
from fleetmeter_core.quantities import check_rate_name, check_spelling
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.prices import calls_before, models_called
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.reader import Database, Reader
lazy from fleetmeter_producers.imports.prices import PriceSheet


@dataclass
class PricesSet:
    # Empty if the books already said all of it.
    records: list[Price]
    # Null if the change could not have reached a stored call.
    repriced_calls: int | None = None
    cost_change: Decimal = Decimal(0)
    # The stored calls that a price from now on leaves alone, and the start of the first one's day.
    earlier_calls: int = 0
    first_day: datetime | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class ModelSet:
    # The scope's record at the date of the change, and when one that charges otherwise takes over.
    price: Price
    until: datetime | None
    # The wider prices that it follows for the rates that it lacks.
    follows: list[Price]
    effect: PricesSet


@operation("POST /v1/prices", roles=FINANCE)
def set_price(
    writer: LedgerWriter,
    *,
    provider: Name,
    model: Name,
    tenant: Name | None = None,
    node: Name | None = None,
    from_: When | None = None,
    rates: Annotated[dict[str, Decimal | None] | None, doc("By name, such as per_million_input. Null removes")] = None,
    currency: Annotated[Currency | None, doc("Of the rates, if not the books' own")] = None,
    service_tier: Name | None = None,
    region: Name | None = None,
    hours: Annotated[str | None, doc("In UTC, such as 16:30-00:30 or Mon-Fri 01:00-04:00")] = None,
    above_input_tokens: Tokens | None = None,
    multiplier: Decimal | UnsetType | None = UNSET,
    same_as: Name | UnsetType | None = UNSET,
    capabilities: tuple[Name, ...] | UnsetType = UNSET,
    context_window: Tokens | UnsetType | None = UNSET,
) -> ModelSet:
    """Record a model and its price.

    What is left out keeps its value. With a service tier, a region, hours or a prompt length, the rates and the
    multiplier are for such calls alone. A back-dated or corrected price re-prices the calls that it applies to.
    """
    stated: dict[str, Any] = dict(rates or {})
    try:
        for name in stated.keys() - {"per_second"}:
            check_rate_name(name)
            if stated[name] is not None:
                check_spelling(name)
    except ValueError as error:
        raise BadParameter("rates", f"{error}.") from None
    if same_as and (tenant or node):
        raise BadParameter("same_as", "it holds for all tenants and nodes, so set it without those.")
    given: dict[str, object] = {"multiplier": multiplier, "same_as": same_as, "currency": currency or UNSET}
    given |= {"capabilities": capabilities, "context_window": context_window}
    stated |= {name: value for name, value in given.items() if value is not UNSET}
    scope, start = Scope(provider, model, tenant, node), time_of("from", from_, writer.snapshot.billing)
    # Providers write these in lower case.
    conditions = Conditions(service_tier and service_tier.lower(), region and region.lower(), hours, above_input_tokens)
    done = set_prices(writer, [PriceChange(scope, start, stated, conditions)])
    book, at = writer.snapshot.price_book, start or datetime.now(UTC)
    price = book.record_at(scope, at)
    assert price
    later = (other for other in book.histories[scope] if other.valid_from > price.valid_from)
    until = next((other.valid_from for other in later if not charges_alike(price, other)), None)
    return ModelSet(price, until, [other for other in book.prices_at(scope, at) if other is not price], done)


@operation("POST /v1/prices/import", roles=FINANCE, dry_runs=True)
def import_prices(writer: LedgerWriter, *, file: Upload, from_: When | None = None) -> PricesSet:
    """Store the prices in a CSV file or a workbook: all of them or, if a row is wrong, none."""
    billing = writer.snapshot.billing
    sheet = PriceSheet(file.source, file.layout(billing))
    done = set_prices(writer, sheet.changes(time_of("from", from_, billing)))
    if sheet.unread_columns:
        done.notes.append(f"Columns left out: {', '.join(sheet.unread_columns)}.")
    return done


def set_prices(writer: LedgerWriter, changes: Sequence[PriceChange]) -> PricesSet:
    book, now = writer.snapshot.price_book, datetime.now(UTC)
    try:
        done = PricesSet(records_for(changes, book, now))
    except ValueError as error:
        field, _, problem = str(error).partition(" ")
        if field in ("hours", "multiplier") or field.startswith("per_"):
            raise BadParameter(field, f"it {problem}.") from None
        raise BadParameter("price", f"{error}.") from None
    for currency in {price.currency for price in done.records if price.currency}:
        check_convertible(book, currency)
    if not done.records or writer.dry_run:
        return done
    result = writer.store_changes(done.records)
    done.records = [event for event in result.controls if isinstance(event, Price)]
    if result.repriced_calls or any(change.valid_from and change.charges for change in changes):
        done.repriced_calls, done.cost_change = result.repriced_calls, result.cost_change
    with Reader(Database(writer.ledger)) as reader:
        if undated := {change.scope for change in changes if change.charges and change.valid_from is None}:
            done.earlier_calls, done.first_day = calls_before(reader, undated, now)
        if len(changes) > 1 or not (done.first_day or done.repriced_calls):
            models = {f"{change.scope.provider}/{change.scope.model}" for change in changes} - models_called(reader)
            done.notes += near_misses(writer.ledger, "model", sorted(models))
    return done


def check_convertible(book: PriceBook, currency: str) -> None:
    if currency != book.currency and not book.exchange_rates.get(currency):
        raise Conflict(
            f"These prices are in {currency}, and the books are in {book.currency}. "
            f"First say what one {currency} is worth: fleetmeter fx {currency} RATE"
        )
