import click

from fleetmeter.cli.books import Books, LocalBooks, with_books
from fleetmeter.cli.changes import reason_option
from fleetmeter.cli.output import say
lazy from fleetmeter.cli.statement_text import statement_text
lazy from fleetmeter.ledgers import open_ledger, warn_of_unread_events
lazy from fleetmeter_control.operations.months import close_month


@click.command("close")
@click.argument("month")
@click.option("--dry-run", is_flag=True, help="Show the totals and what is in doubt, and leave the month open.")
@click.option("--force", is_flag=True, help="Close it although something would be frozen wrongly.")
@reason_option
@with_books
def command(books: Books, month: str, dry_run: bool, force: bool) -> None:
    """Freeze a month's statement for good.

    It stops if calls lack a price, a node's cost or their times, if calls are missing, or if estimates are large.
    Late calls and later price changes become corrections in the next open month.

    \b
    fleetmeter close 2026-12 --dry-run
    fleetmeter close 2026-12
    """

    if isinstance(books, LocalBooks):
        warn_of_unread_events(books.settings, open_ledger(books.settings))
    done = books.perform(close_month, month=month, force=force)
    click.echo(statement_text(done.statement))
    if done.doubts:
        say("This would be frozen wrongly:" if dry_run else "It was closed in spite of this:")
        say(*(f"- {doubt.text}" for doubt in done.doubts))
    elif dry_run:
        say("Nothing is in doubt, so it can be closed.")
