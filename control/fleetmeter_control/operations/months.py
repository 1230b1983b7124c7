"""Closing a month. Calls that arrive meanwhile are not in the stored lines, so they become corrections."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.finance import Closing
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.statements.silence import silent_nodes
from fleetmeter_warehouse.reports.statements.statement import Statement, statement


class MonthClosed(NamedTuple):
    statement: Statement
    # The nodes that have reported no call since the month's end, each with its last call's end.
    silent_nodes: dict[str, datetime | None]


def close_month(writer: LedgerWriter, month: str) -> MonthClosed:
    with Reader(Database(writer.ledger)) as reader:
        stated = _ready_statement(reader, month)
        silent = silent_nodes(reader, stated.closing.since, stated.closing.until)
    try:
        result = writer.store_changes([stated.closing])
    except FleetmeterError:
        if all(closing.id != stated.closing.id for closing in writer.snapshot.controls(Closing)):
            raise
        result = None
    if not (result and result.stored):
        raise FleetmeterError("Another closing was stored meanwhile, so this one was not. Run it again.")
    return MonthClosed(replace(stated, closed=not writer.dry_run), silent)


def _ready_statement(reader: Reader, month: str) -> Statement:
    """The statement of a month that can be closed."""
    # Taken first, since idle time is only counted up to the moment of the query.
    now = datetime.now(UTC)
    stated = statement(reader, month)
    closing, zone = stated.closing, reader.snapshot.billing.zone
    if stated.closed:
        raise FleetmeterError(f"{month} was already closed, on {closing.when.astimezone(zone):%Y-%m-%d at %H:%M}.")
    if now < closing.until:
        raise FleetmeterError(
            f"{month} has not ended. It can be closed from {closing.until.astimezone(zone):%Y-%m-%d %H:%M} ({zone})."
        )
    return stated
