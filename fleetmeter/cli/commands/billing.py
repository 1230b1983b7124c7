from typing import Any

import click
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, reason_option
from fleetmeter.cli.options import common_options
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter_control.operations.billing import get_billing, set_billing


@click.group("billing")
@common_options
def command() -> None:
    """Show or change the currency and the zone that the books are kept in.

    \b
    fleetmeter billing show
    fleetmeter billing set --timezone Europe/Berlin
    """


@command.command("show")
@format_option
@with_books
def show(books: Books, output_format: str) -> None:
    """Show the books' currency, zone and issuer.

    \b
    fleetmeter billing show --format json
    """

    billing = books.perform(get_billing)
    print_rows(pa.Table.from_pylist([billing.decision]), output_format, billing.zone)


@command.command("set")
@click.option("--currency", metavar="CODE", help="Such as EUR. It is a label: no amount is converted.")
@click.option("--timezone", metavar="ZONE", help="Where days and months begin, such as Europe/Berlin.")
@click.option("--issuer", help="Who issues the statements.")
@click.option(
    "--local-calls",
    type=click.Choice(["auto", "gpu-cost", "price"]),
    help="What a local call is due at. auto: its price if it has one, else its GPU cost.",
)
@click.option("--idle", type=click.Choice(["line", "share"]), help="With share, each node's users owe its idle cost.")
@reason_option
@with_books
def set_fields(books: Books, **fields: Any) -> None:
    """Change them for everyone. Months that are closed keep theirs.

    \b
    fleetmeter billing set --currency EUR --timezone Europe/Berlin --reason "Books move to the Berlin office"
    """

    if not any(value is not None for value in fields.values()):
        raise click.UsageError("Give --currency, --timezone, --issuer, --local-calls or --idle.")
    done = books.perform(set_billing, **fields)
    billing = done.billing
    say(f"The books are in {billing.currency} and {billing.timezone} time, and {billing.issuer} issues the statements.")
    if fields["local_calls"] or fields["idle"]:
        say(f"What is due goes by --local-calls {billing.local_calls} and --idle {billing.idle}.")
    if not done.changed:
        say(UNCHANGED)
    if billing.currency != done.currency_before and done.holds_amounts:
        say(f"Nothing was converted: every amount that was in {done.currency_before} now reads as {billing.currency}.")
    if stale := done.stale_settings:
        say(f"Correct or remove {' and '.join(stale)} under [billing]: nothing can write with settings that disagree.")
