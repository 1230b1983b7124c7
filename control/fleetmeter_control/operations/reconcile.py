"""A provider's bill against what was metered, and booking the difference."""

from calendar import monthrange
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import msgspec

from fleetmeter_control.operation import FINANCE, operation
from fleetmeter_control.operations.adjustments import AdjustmentBooked, book_adjustment
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_control.upload import Upload
from fleetmeter_core.currencies import minor_places
from fleetmeter_core.errors import Conflict
from fleetmeter_core.events.chargeback import Adjustment
from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.reconciliation import (
    NO_MODEL,
    Billed,
    BookedDays,
    Cause,
    Metered,
    booked_differences,
    likely_causes,
    model_key,
)
from fleetmeter_core.times import MICROSECOND
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Database, Reader, template
from fleetmeter_warehouse.sql import render
lazy from fleetmeter_producers.imports.exports.bill import Bill, read_bill


class ComparedDay(msgspec.Struct):
    day: Annotated[date, doc("In UTC, as providers count")]
    provider: str
    model: str
    billed: Annotated[Decimal | None, doc("Null where the file has only tokens, and the model has no price")]
    metered: Decimal
    difference: Annotated[Decimal | None, doc("Billed less metered")]
    cause: Annotated[Cause | None, doc("The likely one. Null where the two agree")]
    billed_calls: int | None
    metered_calls: int
    billed_tokens: int | None
    metered_tokens: int


class Reconciliation(msgspec.Struct):
    file_kind: str
    first_day: date
    last_day: date
    days: list[ComparedDay]
    notes: list[str]
    booked: list[AdjustmentBooked] = []


@operation("POST /v1/reconcile", roles=(*FINANCE, "read-only"))
def reconcile(reader: Reader, *, file: Upload) -> Reconciliation:
    """Compare a provider's usage or cost export with what was metered, by day and model.

    It stores nothing.
    """
    snapshot = reader.snapshot
    bill = read_bill(file.source, file.layout(snapshot.billing), snapshot.price_book)
    period = TimeRange(bill.since, bill.until)
    query = render(template("metered_days"), snapshot, bill.since, bill.until, in_range=period.sql())
    metered = reader.fetch(query).to_pylist()
    days = _compared(bill, metered, Decimal("0.5").scaleb(-minor_places(snapshot.billing.currency)))
    span = bill.since.date(), (bill.until - MICROSECOND).date()
    return Reconciliation(bill.title, *span, days, list(_notes(bill, metered)))


@operation("POST /v1/reconcile/book", roles=FINANCE, creates_ledger=False)
def book_difference(
    writer: LedgerWriter,
    *,
    file: Upload,
    reason: Annotated[Name, doc("Why. It is on the statements")],
    tenant: Annotated[Name, doc("Who bears it. If left out, all share it")] | None = None,
) -> Reconciliation:
    """Compare a provider's export with what was metered, and book the difference.

    It is one adjustment for each provider and month, which replaces any that was booked for the same days.
    """
    with Reader(Database(writer.ledger)) as reader:
        found = reconcile(reader, file=file)
    if unpriced := next((row for row in found.days if row.cause == "no_price"), None):
        raise Conflict(f"{unpriced.model} has no price on {unpriced.day}. Set one first, or it would be charged twice.")
    differences = defaultdict[tuple[str, date], Decimal](Decimal)
    for row in found.days:
        differences[row.provider, row.day.replace(day=1)] += row.difference or 0
    places, bookings = minor_places(writer.snapshot.billing.currency), []
    for (provider, start), difference in sorted(differences.items()):
        end = start.replace(day=monthrange(start.year, start.month)[1])
        days = BookedDays(provider, max(start, found.first_day), min(end, found.last_day))
        month, amount = f"{start:%Y-%m}", round(difference, places)
        # Taking back comes first, so that a stop half-way never leaves a difference booked twice.
        earlier = _booked_within(writer.snapshot, days)
        bookings += [(it.entry, month, it.tenant, Decimal(0)) for it in earlier if it.entry != days.entry or not amount]
        bookings += [(days.entry, month, tenant, amount)] * bool(amount)
    for entry, month, payer, amount in bookings:
        found.booked.append(book_adjustment(writer, month=month, tenant=payer, amount=amount, entry=entry))
    return found


def _compared(bill: Bill, metered: list[dict[str, Any]], tolerance: Decimal) -> list[ComparedDay]:
    providers = {provider for _, provider, _ in bill.days}
    by_model = any(model != NO_MODEL for _, _, model in bill.days)
    names: dict[tuple[str, str], str] = {}
    sides = defaultdict[tuple[str, str], defaultdict[date, tuple[list[Billed], list[Metered]]]](
        lambda: defaultdict(lambda: ([], []))
    )

    def sides_of(day: date, provider: str, model: str) -> tuple[list[Billed], list[Metered]]:
        return sides[provider, names.setdefault((provider, model_key(model)), model)][day]

    for row in sorted(metered, key=lambda row: row["model"]):
        if row["provider"] in providers:
            own = Metered(*(row[name] for name in Metered._fields))
            sides_of(row["day"], row["provider"], row["model"] if by_model else NO_MODEL)[1].append(own)
    for key, parts in sorted(bill.days.items()):
        sides_of(*key)[0].extend(parts)

    # What the file does not count is unknown also where it has no row.
    counted = _added(Billed, [part for parts in bill.days.values() for part in parts])
    unbilled = Billed(calls=counted.calls and 0, tokens=counted.tokens and 0)
    rows = []
    for (provider, model), parts_by_day in sides.items():
        days = {
            day: (_added(Billed, theirs or [unbilled]), _added(Metered, ours or [Metered()]))
            for day, (theirs, ours) in parts_by_day.items()
        }
        causes = likely_causes(days, tolerance)
        for day, (billed, own) in days.items():
            cause = "tools" if day in causes and model == NO_MODEL and by_model else causes.get(day)
            amount = None if billed.amount is None else round(billed.amount, MONEY_PLACES)
            rows.append(
                ComparedDay(
                    day,
                    provider,
                    model,
                    billed=amount,
                    metered=round(own.amount, MONEY_PLACES),
                    difference=None if amount is None else amount - own.amount,
                    cause=cause,
                    billed_calls=billed.calls,
                    metered_calls=own.calls,
                    billed_tokens=billed.tokens,
                    metered_tokens=own.tokens,
                )
            )
    return sorted(rows, key=lambda row: (row.day, row.provider, row.model))


def _added[Side: (Billed, Metered)](kind: type[Side], parts: Iterable[Side]) -> Side:
    """A figure that any part lacks is unknown."""
    sums: list[Any] = [None if None in figures else sum(figures) for figures in zip(*parts, strict=True)]
    return kind(*sums)


def _notes(bill: Bill, metered: list[dict[str, Any]]) -> Iterator[str]:
    if not bill.has_amounts:
        yield "This file has no amounts, so its tokens are at your own prices. To check those, give the cost export."
    if bill.has_unfinished_rows:
        yield "Rows whose time was not over when the file was saved are left out."
    providers, models = {key[1] for key in bill.days}, {model_key(key[2]) for key in bill.days}
    others = {row["provider"] for row in metered if model_key(row["model"]) in models} - providers
    if others:
        names = " and ".join(sorted(others))
        yield f"Its models were also metered under {names}. If the bill is for that, give --set provider={min(others)}."


def _booked_within(snapshot: Snapshot, days: BookedDays) -> Iterator[Adjustment]:
    for booked, adjustment in booked_differences(snapshot.controls(Adjustment)):
        if booked.provider == days.provider and booked.first <= days.last and days.first <= booked.last:
            if booked.first < days.first or days.last < booked.last:
                raise Conflict(
                    f"A difference is booked for {booked.first} to {booked.last}, and this file has only some of "
                    f"those days. Give one with all of them, or undo the adjustment {adjustment.entry}."
                )
            yield adjustment
