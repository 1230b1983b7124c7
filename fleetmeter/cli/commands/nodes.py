import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, reason_option
from fleetmeter.cli.file_options import upload_options
from fleetmeter.cli.output import format_option, print_rows, say
from fleetmeter_core.text import counted
lazy from fleetmeter_control.operations.node_files import import_node_costs
lazy from fleetmeter_control.upload import Upload
lazy from fleetmeter_warehouse.reports.node_costs import node_costs


@click.group("nodes")
def command() -> None:
    """List what the nodes cost, or import that from a file.

    \b
    fleetmeter nodes list
    fleetmeter nodes import focus-2026-12.csv
    """


@command.command("list")
@click.option("--history", is_flag=True, help="Every record, and not only those that hold now.")
@format_option
@with_books
def list_costs(books: Books, history: bool, output_format: str) -> None:
    """Show what each node costs.

    \b
    fleetmeter nodes list --history --format csv
    """
    rows = books.report("/v1/node-costs", node_costs, history).rows
    if len(rows) or output_format != "table":
        print_rows(rows, output_format, books.billing.zone)
    else:
        click.echo("No node has a cost." if history else "No node has a cost now. --history shows every record.")


@command.command("import")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and store nothing.")
@click.option("--tz", metavar="ZONE", help="The zone of a sheet's dates.  [default: the billing zone]")
@reason_option
@with_books
@upload_options
def import_costs(books: Books, file: Upload, dry_run: bool) -> None:
    """Record nodes' costs from a sheet of rates, or from a cloud's bill in FOCUS.

    A sheet has the columns node, gpus, from and until, and a cost: per_gpu_hour, per_node_hour, per_month, or
    purchase_price with lifetime. The same file again changes nothing.

    \b
    fleetmeter nodes import rates.xlsx
    fleetmeter nodes import focus-2026-12.csv.gz --set gpus=8
    """
    done = books.perform(import_node_costs, file=file)
    records = f"{counted(len(done.stored), 'record')} {'would be stored' if dry_run else 'stored'}."
    say(f"{counted(len(done.nodes), 'node')}: {records if done.stored else UNCHANGED}", *done.notes)
    if done.stored and not dry_run:
        click.echo("To see them: fleetmeter nodes list --history")
