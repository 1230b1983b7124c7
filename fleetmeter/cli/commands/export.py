import sys
from pathlib import Path

import click
lazy import msgspec

from fleetmeter.cli.books import Books, LocalBooks, with_books
from fleetmeter.cli.filter_options import filter_options
from fleetmeter.cli.output import harmless_lines, say
lazy from fleetmeter.cli.remote import RemoteBooks, query_of
lazy from fleetmeter.cli.statement_text import statement_text
lazy from fleetmeter_core.events.finance import Idle
lazy from fleetmeter_warehouse.reports.selection import Filters
lazy from fleetmeter_warehouse.reports.statements.exports import Format, export, file_name
lazy from fleetmeter_warehouse.reports.statements.rows import statement_rows
lazy from fleetmeter_warehouse.reports.statements.summary import Overview, overview, statement_summary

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
    help="Idle GPU cost on its own line, or shared among each node's users.  [default: as the books say]",
)
@click.option("--by", default="", help="Divide each line by these, such as user,tag.project.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="The file to write.  [default: standard output; at a terminal, xlsx and parquet go to fleetmeter-MONTH.*]",
)
@with_books
@filter_options
def command(
    books: Books,
    month: str,
    file_format: Format | None,
    idle: Idle | None,
    by: str,
    filters: Filters,
    output: str | None,
) -> None:
    """Write a month's statement: tokens, charges, GPU cost and amount due for each tenant and model.

    \b
    fleetmeter export --month 2026-12 > december.csv
    fleetmeter export --month 2026-12 --idle share --output december.xlsx
    """

    by_suffix: dict[str, Format] = {".xlsx": "xlsx", ".parquet": "parquet", ".json": "json"}
    file_format = file_format or by_suffix.get(Path(output or "").suffix.lower(), "csv")
    if isinstance(books, LocalBooks):
        contents, breakdown = export(books.reader, filters, month, file_format, by, idle)
        stated = overview(breakdown, statement_rows(breakdown, idle))
    else:
        assert isinstance(books, RemoteBooks)
        asked = {"filters": filters, "month": month, "format": file_format, "by": by, "idle": idle}
        contents = books.send("GET", "/v1/export", list(query_of(asked)))
        if file_format == "json":
            contents = bytes(msgspec.json.decode(contents, type=dict[str, msgspec.Raw])["data"])
        summary = books.report("/v1/statement", statement_summary, filters, month, "tenant", idle)
        stated = msgspec.convert(summary.extras, Overview)
    if file_format in _BINARY and output in (None, "-") and sys.stdout.isatty():
        output = file_name(month, file_format)
    if output is None or output == "-":
        click.echo(harmless_lines(contents.decode()) if sys.stdout.isatty() else contents, nl=False)
    else:
        Path(output).write_bytes(contents)
        say(f"Wrote {output}.", err=True)
    click.echo(statement_text(stated, filtered=bool(filters.values)), err=True)
