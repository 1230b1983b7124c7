"""Setting prices, and what that did to the books."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.prices import Price
from fleetmeter_core.price_changes import PriceChange, records_for
from fleetmeter_streams.step import Result
from fleetmeter_warehouse.reports.prices import calls_before
from fleetmeter_warehouse.reports.reader import Database, Reader


@dataclass
class PricesSet:
    # Empty if the books already said all of it.
    records: list[Price]
    result: Result = field(default_factory=Result)
    # The stored calls that a price from now on leaves alone, and the start of the first one's day.
    earlier_calls: int = 0
    first_day: datetime | None = None


def set_prices(writer: LedgerWriter, changes: Sequence[PriceChange]) -> PricesSet:
    try:
        records = records_for(changes, writer.snapshot.price_book, datetime.now(UTC))
    except ValueError as error:
        raise FleetmeterError(f"That cannot be a price: {error}.") from None
    if not records or writer.dry_run:
        return PricesSet(records)
    done = PricesSet(records, writer.store_changes(records))
    if undated := {change.scope for change in changes if change.charges and change.valid_from is None}:
        with Reader(Database(writer.ledger)) as reader:
            done.earlier_calls, done.first_day = calls_before(reader, undated, datetime.now(UTC))
    return done
