"""Storing prices, and saying what they did to the books."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from fleetmeter.cli.near_misses import near_misses
from fleetmeter.cli.price_text import signed_money
from fleetmeter_control.operations.store import Writer
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.prices import Price
from fleetmeter_core.price_changes import PriceChange, records_for
from fleetmeter_core.settings import Settings
from fleetmeter_core.text import counted
from fleetmeter_streams.step import Result
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.prices import calls_before
from fleetmeter_warehouse.reports.ranges import parse_time
from fleetmeter_warehouse.reports.reader import Database, Reader


def start_time(text: str | None, settings: Settings) -> datetime | None:
    return None if text is None else parse_time("--from", text, settings.billing.zone, datetime.now(UTC))


def store_prices(
    writer: Writer, changes: Sequence[PriceChange], settings: Settings, *, dry_run: bool = False
) -> tuple[list[Price], list[str]]:
    """Commit the changes. Gives the records that they made, and the lines that tell their effect."""
    ledger = writer.step.ledger
    try:
        records = records_for(changes, ledger.snapshot().price_book, datetime.now(UTC))
    except ValueError as error:
        raise FleetmeterError(f"That cannot be a price: {error}.") from None
    if not records:
        return records, ["The ledger already has this, so nothing changed."]
    if dry_run:
        return records, ["This was a dry run, so nothing changed."]
    return records, list(_effects(writer.store_events(records), changes, ledger, settings))


def _effects(result: Result, changes: Sequence[PriceChange], ledger: Ledger, settings: Settings) -> Iterator[str]:
    charging = [change for change in changes if change.charges]
    if result.repriced_calls:
        change_text = signed_money(result.cost_change, settings)
        yield f"Re-priced {counted(result.repriced_calls, 'call')}. Charges changed by {change_text}."
    elif any(change.valid_from for change in charging):
        yield "No stored call changed its cost."
    first_day = None
    if undated := {change.scope for change in charging if change.valid_from is None}:
        with Reader(Database(ledger)) as reader:
            count, first_day = calls_before(reader, undated, datetime.now(UTC))
        if first_day:
            day = first_day.astimezone(settings.billing.zone).date()
            yield f"This leaves {counted(count, 'earlier call')} alone. To back-date it, repeat it with --from {day}."
    if len(changes) > 1 or not (first_day or result.repriced_calls):
        yield from near_misses(ledger, "model", (f"{change.scope.provider}/{change.scope.model}" for change in changes))
