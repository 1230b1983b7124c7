import sys
from pathlib import Path

import click

from fleetmeter.cli.filter_options import filter_options
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import harmless_lines, reading, say
lazy from fleetmeter.cli.statement_text import statement_text
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_warehouse.reports.selection import Filters, parse_by
lazy from fleetmeter_warehouse.reports.statements.breakdown import break_down
lazy from fleetmeter_warehouse.reports.statements.exports import Format, export, file_name
lazy from fleetmeter_warehouse.reports.statements.rows import Idle
lazy from fleetmeter_warehouse.reports.statements.statement import statement

_BINARY = ("xlsx", "parquet")


@click.command("export")
@click.option("--month", required=True, metavar="YYYY-MM", help="In the billing zone.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["csv", "xlsx", "parquet", "focus", "json"]),
    help="focus is CSV in FOCUS 1.2.  [default: by the name of --output, else csv]",
)
@click.option(
    "--idle",
    type=click.Choice(["line", "share"]),
    default="line",
    show_default=True,
    help="Idle GPU cost on its own line, or shared among each node's users.",
)
@click.option("--by", default="", help="Divide each line by these, such as user,tag.project.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="The file to write.  [default: standard output; at a terminal, xlsx and parquet go to fleetmeter-MONTH.*]",
)
@with_settings
@filter_options
def command(
    settings: Settings,
    month: str,
    file_format: Format | None,
    idle: Idle,
    by: str,
    filters: Filters,
    output: str | None,
) -> None:
    """Write a month's statement: tokens, charges and GPU cost for each tenant and model.

    \b
    fleetmeter export --month 2026-12 > december.csv
    fleetmeter export --month 2026-12 --idle share --output december.xlsx
    """

    by_suffix: dict[str, Format] = {".xlsx": "xlsx", ".parquet": "parquet", ".json": "json"}
    file_format = file_format or by_suffix.get(Path(output or "").suffix.lower(), "csv")
    with reading(settings) as reader:
        breakdown = break_down(reader, statement(reader, month), parse_by(by), filters)
    contents = export(breakdown, file_format, idle)
    if file_format in _BINARY and output in (None, "-") and sys.stdout.isatty():
        output = file_name(month, file_format)
    if output is None or output == "-":
        click.echo(harmless_lines(contents.decode()) if sys.stdout.isatty() else contents, nl=False)
    else:
        Path(output).write_bytes(contents)
        say(f"Wrote {output}.", err=True)
    click.echo(statement_text(breakdown, idle, filtered=bool(filters.values)), err=True)
