import click

from fleetmeter.cli.books import Books, with_books, with_period
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter_warehouse.reports.audit import audit
lazy from fleetmeter_warehouse.reports.ranges import TimeRange


@click.command("audit")
@click.option("--type", "change_type", metavar="TYPE", help="Only this kind of change, such as price, budget or key.")
@click.option("--actor", help="Only this actor's changes.")
@click.option("--search", metavar="TEXT", help="Only changes with this in their subject, a value or the reason.")
@format_option
@with_books
@with_period
def command(
    books: Books,
    period: TimeRange,
    change_type: str | None,
    actor: str | None,
    search: str | None,
    output_format: str,
) -> None:
    """Show who changed what, when and why, with the value before. Oldest first.

    \b
    fleetmeter audit --since 168h
    fleetmeter audit --type budget --search acme --format csv
    """

    rows = books.report("/v1/audit", audit, period, change_type, actor, search).rows
    if output_format != "table":
        print_rows(rows, output_format, period.zone)
        return
    if not len(rows):
        click.echo("No change matches.")
    # Values are too wide for columns.
    for row in rows.to_pylist():
        heading = " ".join(filter(None, (row["type"], row["subject"])))
        say(f"{row['made_at'].astimezone(period.zone):%Y-%m-%d %H:%M:%S}  {heading}  by {row['actor'] or 'unknown'}")
        say(*(f"  {name:7}{row[name]}" for name in ("before", "after", "reason") if row[name] not in (None, "{}")))
