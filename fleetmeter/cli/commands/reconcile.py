from collections import Counter
from collections.abc import Iterator
from typing import Any
lazy from decimal import Decimal

import click
lazy import msgspec
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import given_reason, reason_option
from fleetmeter.cli.file_options import upload_options
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter_control.operations.reconcile import ComparedDay, Reconciliation, book_difference, reconcile
lazy from fleetmeter_control.upload import Upload
lazy from fleetmeter_core.reconciliation import CAUSES
lazy from fleetmeter_core.text import money_text
lazy from fleetmeter_warehouse.schema import MONEY

_AMOUNTS = ("billed", "metered", "difference")


@click.command("reconcile")
@click.option("--book", is_flag=True, help="Book the difference as an adjustment. It needs --reason.")
@click.option("--tenant", help="With --book: who bears it.  [default: all, by their amount due]")
@format_option
@reason_option
@with_books
@upload_options
def command(books: Books, file: Upload, book: bool, tenant: str | None, output_format: str) -> None:
    """Compare a provider's usage or cost export with what was metered, by UTC day and model. It stores no call.

    It reads OpenAI's, Anthropic's and OpenRouter's exports, and LiteLLM's spend logs. Booking twice books once.

    \b
    fleetmeter reconcile cost_2026-12.csv
    fleetmeter reconcile cost_2026-12.csv --book --reason "OpenAI's December invoice"
    """
    reason = given_reason() or ""
    if book and not reason:
        raise click.UsageError("--book needs a --reason, which the statements show.")
    if tenant and not book:
        raise click.UsageError("--tenant says who bears the difference, so it goes with --book.")
    if book:
        found = books.perform(book_difference, file=file, reason=reason, tenant=tenant)
    else:
        found = books.perform(reconcile, file=file)
    billing, is_table = books.billing, output_format == "table"
    rows = _rows(found.days)
    amounts = dict.fromkeys(_AMOUNTS, billing.currency)
    print_rows(_without_unknown(rows) if is_table else rows, output_format, billing.zone, amounts)
    say(*[""] * is_table, *_summary(found, billing.currency), *found.notes, err=not is_table)
    if book:
        say(*_booking_lines(found, billing.currency), err=not is_table)


def _rows(days: list[ComparedDay]) -> pa.Table:
    rows: list[dict[str, Any]] = [msgspec.structs.asdict(day) | {"day": day.day.isoformat()} for day in days]
    types = {name: pa.int64() if name.endswith(("calls", "tokens")) else pa.string() for name in rows[0]}
    return pa.Table.from_pylist(rows, pa.schema(types | dict.fromkeys(_AMOUNTS, MONEY)))


def _without_unknown(rows: pa.Table) -> pa.Table:
    """Without the counts that the file leaves empty."""
    unknown = [unit for unit in ("calls", "tokens") if rows[f"billed_{unit}"].null_count == len(rows)]
    return rows.drop_columns([f"{side}_{unit}" for unit in unknown for side in ("billed", "metered")])


def _summary(found: Reconciliation, currency: str) -> Iterator[str]:
    billed, metered, difference = (Decimal(sum(getattr(day, name) or 0 for day in found.days)) for name in _AMOUNTS)
    yield (
        f"{found.file_kind}, {found.first_day} to {found.last_day}: billed {money_text(billed, currency)}, metered "
        f"{money_text(metered, currency)}, difference {money_text(difference, currency, signed=True)} {currency}."
    )
    by_cause = Counter[str]()
    for day in found.days:
        if day.cause:
            by_cause.update({f"{day.cause}: {CAUSES[day.cause]}": day.difference or 0})
    for cause, amount in sorted(by_cause.items(), key=lambda pair: -abs(pair[1])):
        yield f"{money_text(Decimal(amount), currency, signed=True):>14}  {cause}"
    if not by_cause:
        yield "Each day agrees, to within rounding."


def _booking_lines(found: Reconciliation, currency: str) -> Iterator[str]:
    for done in found.booked:
        entry, amount, payer = done.adjustment.entry, done.adjustment.amount, done.adjustment.tenant
        verb = "Booked" if done.changed else "Already booked:"
        booked = f"{verb} {amount:+,f} {currency} for {payer or 'all tenants'} in {done.stated_in}, as {entry}."
        yield from (booked if amount else f"Took back {entry}.", *done.notes)
    if not found.booked:
        yield "There is nothing to book."
