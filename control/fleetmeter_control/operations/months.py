"""Closing a month. Calls that arrive meanwhile are not in the stored lines, so they become corrections."""

from dataclasses import replace
from typing import Annotated

import msgspec

from fleetmeter_control.operation import FINANCE, operation
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.errors import Conflict, FleetmeterError
from fleetmeter_core.events.fields import doc
from fleetmeter_core.events.finance import ClosedMonth, Closing
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.statements.breakdown import whole_lines
from fleetmeter_warehouse.reports.statements.doubts import Doubt, doubts
from fleetmeter_warehouse.reports.statements.rows import statement_rows
from fleetmeter_warehouse.reports.statements.statement import Statement, statement
from fleetmeter_warehouse.reports.statements.summary import Overview, overview
from fleetmeter_warehouse.reports.statements.workings import with_workings

_DOUBTS_IN_ERROR = 20


class MonthClosed(msgspec.Struct):
    statement: Overview
    doubts: Annotated[list[Doubt], doc("What is frozen wrongly, or in a dry run would be")]


@operation("POST /v1/closings", roles=FINANCE, dry_runs=True, creates_ledger=False)
def close_month(
    writer: LedgerWriter,
    *,
    month: Annotated[str, doc("Such as 2026-12")],
    force: Annotated[bool, doc("Close it although something would be frozen wrongly")] = False,
) -> MonthClosed:
    """Freeze a month's statement for good.

    It answers 409 if calls lack a price, a node's cost or their times, if calls are missing, or if estimates are large.
    """
    if not writer.dry_run:
        # Any split of GPU time that the statement lacks would else be worked out for it, and again to be stored.
        writer.step.settle()
    with Reader(Database(writer.ledger)) as reader:
        stated = _ready_statement(reader, month)
        found = doubts(reader, stated.closing)
        if not writer.dry_run:
            _refuse_doubts(month, [] if force else found)
            stated = replace(with_workings(reader, stated), closed=True)
            _store(writer, stated.closing)
    breakdown = whole_lines(stated)
    return MonthClosed(overview(breakdown, statement_rows(breakdown)), found)


def _ready_statement(reader: Reader, month: str) -> Statement:
    """The statement of a month that can be closed."""
    stated = statement(reader, month)
    closing, zone = stated.closing, reader.snapshot.billing.zone
    if stated.closed:
        raise Conflict(f"{month} was already closed, on {closing.when.astimezone(zone):%Y-%m-%d at %H:%M}.")
    if reader.now < closing.until:
        raise Conflict(
            f"{month} has not ended. It can be closed from {closing.until.astimezone(zone):%Y-%m-%d %H:%M} ({zone})."
        )
    return stated


def _refuse_doubts(month: str, found: list[Doubt]) -> None:
    if found:
        texts = [doubt.text for doubt in found[:_DOUBTS_IN_ERROR]]
        texts += [f"A dry run shows {len(found) - len(texts):,} more."] * (len(found) > len(texts))
        remedy = "Mend this first, or close it with --force. What is mended later becomes a correction."
        raise Conflict("\n".join((f"{month} was not closed.", *(f"- {text}" for text in texts), remedy)))


def _store(writer: LedgerWriter, closing: Closing) -> None:
    try:
        result = writer.store_changes([closing])
    except FleetmeterError:
        if all(stored.id != closing.id for stored in writer.snapshot.controls(ClosedMonth)):
            raise
        result = None
    if not (result and result.stored):
        raise Conflict("Another closing was stored meanwhile, so this one was not. Run it again.")
