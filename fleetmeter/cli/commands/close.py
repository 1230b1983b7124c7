from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import reading, say

if TYPE_CHECKING:
    from fleetmeter_core.settings import Settings


@click.command("close")
@click.argument("month")
@click.option("--dry-run", is_flag=True, help="Show the totals and the silent nodes, and leave the month open.")
@with_settings
def command(settings: "Settings", month: str, dry_run: bool) -> None:
    """Freeze a month's statement for good.

    Late calls and later price changes become corrections in the next open month.

    \b
    fleetmeter close 2026-12
    """
    from fleetmeter.cli.months import close_month, ready_statement
    from fleetmeter.cli.statement_text import statement_text
    from fleetmeter_warehouse.reports.statements.silence import silent_nodes

    with reading(settings) as reader:
        stated = ready_statement(reader, month)
        silent = silent_nodes(reader, stated.closing.since, stated.closing.until)
    click.echo(statement_text(stated if dry_run else close_month(settings, stated)))
    if silent:
        click.echo(
            "These nodes have not reported past the month's end. Calls that they still hold will be corrections:"
        )
    for node, last in silent.items():
        heard = f"last call {last.astimezone(settings.billing.zone):%Y-%m-%d %H:%M}" if last else "no call in the month"
        say(f"  {node}: {heard}")
