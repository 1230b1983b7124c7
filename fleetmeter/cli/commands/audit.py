import click

from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import format_option, print_rows, ranged_report, say
lazy from fleetmeter_warehouse.reports.audit import audit
lazy from fleetmeter_warehouse.reports.ranges import TimeRange
lazy from fleetmeter_warehouse.reports.reader import Reader


@click.command("audit")
@click.option("--type", "change_type", metavar="TYPE", help="Only this kind of change, such as price, budget or key.")
@click.option("--actor", help="Only this actor's changes.")
@click.option("--search", metavar="TEXT", help="Only changes with this in their subject, a value or the reason.")
@format_option
@with_settings
@ranged_report
def command(
    reader: Reader,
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

    rows = audit(reader, period, change_type, actor, search)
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
