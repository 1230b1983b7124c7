import click
lazy import msgspec
lazy import pyarrow.compute as pc

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.filter_options import filter_options
from fleetmeter.cli.output import format_option, print_rows
from fleetmeter_core.dimensions import DIMENSION_LIST
lazy from fleetmeter.cli.statement_text import statement_text
lazy from fleetmeter_core.events.finance import Idle
lazy from fleetmeter_warehouse.reports.selection import Filters
lazy from fleetmeter_warehouse.reports.statements.rows import DUE
lazy from fleetmeter_warehouse.reports.statements.summary import SUMMED, Overview, statement_summary


@click.command("statement")
@click.option("--month", required=True, metavar="YYYY-MM", help="In the billing zone.")
@click.option("--by", default="cost_center,tenant", show_default=True, help=f"Any of {DIMENSION_LIST}.")
@click.option(
    "--idle",
    type=click.Choice(["line", "share"]),
    help="Idle GPU cost on its own line, or shared among each node's users.  [default: as the books say]",
)
@format_option
@with_books
@filter_options
def command(books: Books, month: str, by: str, idle: Idle | None, filters: Filters, output_format: str) -> None:
    """Show what each tenant or cost centre owes for a month.

    \b
    fleetmeter statement --month 2026-12
    fleetmeter statement --month 2026-12 --by cost_center --format csv
    """

    answer = books.report("/v1/statement", statement_summary, filters, month, by, idle)
    rows, is_table = answer.rows, output_format == "table"
    if is_table:
        # The idle time that nobody owes is in the sentence below the table.
        rows = rows.filter(pc.or_(pc.not_equal(rows["calls"], 0), pc.not_equal(rows["amount_due"], 0)))
        rows = rows.drop_columns([name for name in SUMMED if name not in (*DUE, "of_which_corrections")])
    if len(rows) or not is_table:
        print_rows(rows, output_format, books.billing.zone)
    stated = msgspec.convert(answer.extras, Overview)
    click.echo(statement_text(stated, filtered=bool(filters.values)), err=not is_table)
