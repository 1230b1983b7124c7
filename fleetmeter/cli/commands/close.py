import click

from fleetmeter.cli.changes import open_writer, reason_option
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say
lazy from fleetmeter.cli.statement_text import statement_text
lazy from fleetmeter.ledgers import warn_of_unread_events
lazy from fleetmeter_control.operations.months import close_month
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_warehouse.reports.statements.breakdown import whole_lines


@click.command("close")
@click.argument("month")
@click.option("--dry-run", is_flag=True, help="Show the totals and the silent nodes, and leave the month open.")
@reason_option
@with_settings
def command(settings: Settings, month: str, dry_run: bool) -> None:
    """Freeze a month's statement for good.

    Late calls and later price changes become corrections in the next open month.

    \b
    fleetmeter close 2026-12
    """

    with open_writer(settings, create=False, dry_run=dry_run) as writer:
        warn_of_unread_events(settings, writer.ledger)
        stated, silent = close_month(writer, month)
    click.echo(statement_text(whole_lines(stated)))
    zone = writer.snapshot.billing.zone
    if silent:
        click.echo(
            "These nodes have not reported past the month's end. Calls that they still hold will be corrections:"
        )
    for node, last in silent.items():
        heard = f"last call {last.astimezone(zone):%Y-%m-%d %H:%M}" if last else "no call in the month"
        say(f"  {node}: {heard}")
