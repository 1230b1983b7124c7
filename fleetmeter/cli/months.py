"""Closing a month. Calls that arrive meanwhile are not in the stored lines, so they become corrections."""

from dataclasses import replace
from datetime import UTC, datetime

from fleetmeter_control.operations.store import Writer
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.finance import Closing
from fleetmeter_core.settings import Settings
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.statement import Statement, statement


def ready_statement(reader: Reader, month: str) -> Statement:
    """The statement of a month that can be closed."""
    # Taken first, since idle time is only counted up to the moment of the query.
    now = datetime.now(UTC)
    stated = statement(reader, month)
    closing, zone = stated.closing, reader.snapshot.billing.zone
    if stated.closed:
        raise FleetmeterError(f"{month} was already closed, on {closing.set_at.astimezone(zone):%Y-%m-%d at %H:%M}.")
    if now < closing.until:
        raise FleetmeterError(
            f"{month} has not ended. It can be closed from {closing.until.astimezone(zone):%Y-%m-%d %H:%M} ({zone})."
        )
    return stated


def close_month(settings: Settings, stated: Statement) -> Statement:
    with Writer(settings) as writer:
        try:
            writer.store_events([stated.closing])
        except FleetmeterError:
            if all(closing.id != stated.closing.id for closing in writer.step.ledger.snapshot().controls(Closing)):
                raise
            raise FleetmeterError("Another closing was stored meanwhile, so this one was not. Run it again.") from None
    return replace(stated, closed=True)
