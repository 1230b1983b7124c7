import click
lazy import pyarrow as pa

from fleetmeter.cli.changes import UNCHANGED, open_writer, reason_option
from fleetmeter.cli.options import common_options, with_settings
from fleetmeter.cli.output import format_option, print_rows, reading, say
lazy from fleetmeter_control.operations.billing import set_billing
lazy from fleetmeter_core.settings import Settings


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
@with_settings
def show(settings: Settings, output_format: str) -> None:
    """Show the books' currency, zone and issuer.

    \b
    fleetmeter billing show --format json
    """

    with reading(settings) as reader:
        billing = reader.snapshot.billing
    print_rows(pa.Table.from_pylist([billing.decision]), output_format, billing.zone)


@command.command("set")
@click.option("--currency", metavar="CODE", help="Such as EUR. It is a label: no amount is converted.")
@click.option("--timezone", metavar="ZONE", help="Where days and months begin, such as Europe/Berlin.")
@click.option("--issuer", help="Who issues the statements.")
@reason_option
@with_settings
def set_fields(settings: Settings, **fields: str | None) -> None:
    """Change them for everyone. Months that are closed keep theirs.

    \b
    fleetmeter billing set --currency EUR --timezone Europe/Berlin --reason "Books move to the Berlin office"
    """

    if not any(value is not None for value in fields.values()):
        raise click.UsageError("Give --currency, --timezone or --issuer.")
    with open_writer(settings, any_billing=True) as writer:
        before = writer.snapshot.billing
        changed = set_billing(writer, **fields)
    billing = writer.snapshot.billing
    say(f"The books are in {billing.currency} and {billing.timezone} time, and {billing.issuer} issues the statements.")
    if not changed:
        say(UNCHANGED)
    if billing.currency != before.currency:
        say(f"Nothing was converted: every amount that was in {before.currency} now reads as {billing.currency}.")
    if stale := [name for name, value in settings.billing.stated.items() if value != getattr(billing, name)]:
        say(f"Correct or remove {' and '.join(stale)} under [billing]: nothing can write with settings that disagree.")
