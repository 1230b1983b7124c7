import os
import sys

import click

from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import format_option
lazy from fleetmeter.cli.shell import Shell
lazy from fleetmeter.ledgers import billing_of
lazy from fleetmeter_core.errors import FleetmeterError
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_warehouse.reports.ranges import parse_zone


@click.command("sql")
@click.argument("query", required=False)
@click.option("--tz", metavar="ZONE", help="The zone of dates and times.  [default: the billing zone]")
@format_option
@with_settings
def command(settings: Settings, query: str | None, tz: str | None, output_format: str) -> None:
    """Ask DuckDB about the views. Without QUERY, read statements from a pipe or a prompt.

    \b
    fleetmeter sql "SELECT tenant, sum(cost) FROM calls GROUP BY tenant"
    fleetmeter sql --format csv < question.sql
    """

    shell = Shell(settings, output_format, parse_zone(tz or billing_of(settings).timezone))
    if query is None and sys.stdin.isatty():
        shell.interact()
        return
    try:
        script = (sys.stdin.buffer.read() if query is None else os.fsencode(query)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FleetmeterError("The query is not UTF-8.") from None
    shell.run(script)
