lazy from decimal import Decimal

import click
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, given_reason, reason_option
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter_control.operations.adjustments import AdjustmentBooked, adjust, list_adjustments, undo_adjustment
lazy from fleetmeter_core.currencies import minor_places
lazy from fleetmeter_core.events.chargeback import Adjustment
lazy from fleetmeter_warehouse.reports.formats import money_type
lazy from fleetmeter_warehouse.schema import TIME


@click.command("adjust")
@click.option("--month", metavar="YYYY-MM", help="The month that it belongs to.")
@click.option("--tenant", help="Who gets the credit or pays the fee.")
@click.option("--shared", is_flag=True, help="Overhead: tenants share it, by what they owe for their calls.")
@click.option("--amount", metavar="AMOUNT", help="In the billing currency. Negative for a credit.")
@click.option("--entry", metavar="NAME", help="A name for it. Giving the name again replaces it.")
@click.option("--undo", metavar="ENTRY", help="Take this one back.")
@reason_option
@format_option
@with_books
def command(
    books: Books,
    month: str | None,
    tenant: str | None,
    shared: bool,
    amount: Decimal | None,
    entry: str | None,
    undo: str | None,
    output_format: str,
) -> None:
    """Book a credit, a fee or shared overhead, or list them. The reason is on the statement.

    \b
    fleetmeter adjust --month 2026-12 --tenant acme --amount -250 --reason "Outage on the 9th"
    fleetmeter adjust --month 2026-12 --shared --amount 1200 --entry on-call-2026-12 --reason "On-call"
    fleetmeter adjust --undo on-call-2026-12
    """

    if undo is not None:
        if month or tenant or shared or entry or amount is not None:
            raise click.UsageError("--undo takes only --reason beside it.")
        _say_booked(books, books.perform(undo_adjustment, entry=undo))
    elif amount is None and not (shared or entry or given_reason()):
        _print_list(books, books.perform(list_adjustments, month=month, tenant=tenant), output_format)
    elif month and amount is not None and (reason := given_reason()):
        done = books.perform(
            adjust, month=month, tenant=tenant, shared=shared, amount=amount, reason=reason, entry=entry
        )
        _say_booked(books, done)
    else:
        raise click.UsageError("An adjustment needs --month, --amount and --reason, and --tenant or --shared.")


def _say_booked(books: Books, done: AdjustmentBooked) -> None:
    booked, currency = done.adjustment, books.billing.currency
    amount = f"{abs(booked.amount):,.{minor_places(currency)}f} {currency}"
    if not booked.amount:
        say(f"Adjustment {booked.entry} of {booked.month} is undone.")
    else:
        owes = f"{booked.tenant} owes" if booked.tenant else "the tenants together owe"
        more = "less" if booked.amount < 0 else "more"
        say(f"Adjustment {booked.entry}: for {booked.month}, {owes} {amount} {more}.")
    if not done.changed:
        say(UNCHANGED)
    elif done.stated_in != booked.month:
        say(f"{booked.month} is closed, so any change is a correction on the statement for {done.stated_in}.")
    say(*done.notes, err=True)


def _print_list(books: Books, adjustments: list[Adjustment], output_format: str) -> None:
    if not adjustments and output_format == "table":
        say("No adjustment matches.")
        return
    places = minor_places(books.billing.currency)
    texts = dict.fromkeys(("entry", "month", "tenant"), pa.string())
    schema = pa.schema(texts | {"amount": money_type(places), "reason": pa.string(), "actor": pa.string(), "at": TIME})
    rows = [
        it.decision | {"amount": round(it.amount, places), "reason": it.reason, "actor": it.actor, "at": it.when}
        for it in adjustments
    ]
    print_rows(pa.Table.from_pylist(rows, schema), output_format, books.billing.zone)
