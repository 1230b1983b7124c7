import click
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, given_reason, reason_option
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter.cli.price_text import signed_money
lazy from fleetmeter_control.operations.reassignments import list_reassignments, reassign, undo_reassignment
lazy from fleetmeter_core.text import counted
lazy from fleetmeter_warehouse.schema import TIME

_LISTED = ("id", "tenant", "to", "job", "user", "key_id", "since", "until", "actor", "reason")


@click.command("reassign")
@click.option("--tenant", help="The tenant that has the calls.")
@click.option("--to", metavar="TENANT", help="The tenant that is to have them.")
@click.option("--job", help="Only this job's calls.")
@click.option("--user", help="Only this user's calls.")
@click.option("--key", "key_id", metavar="ID", help="Only the calls made with this key.")
@click.option("--since", metavar="WHEN", help="Only calls that end then or later.")
@click.option("--until", metavar="WHEN", help="Only calls that end before then. Without it, future calls move too.")
@click.option("--undo", metavar="ID", help="Give back the calls of a reassignment.")
@reason_option
@format_option
@with_books
def command(
    books: Books, tenant: str | None, to: str | None, undo: str | None, output_format: str, **narrowing: str | None
) -> None:
    """Move calls to another tenant, or rename a tenant. Without options, list the reassignments.

    Each call keeps its first tenant on record, and a closed month shows the move as a correction.

    \b
    fleetmeter reassign --tenant search --job crawl --to ads --since 2026-12-01 --reason "Run with the wrong key"
    fleetmeter reassign --tenant ml --to research --reason "The team was renamed"
    """

    asked = tenant or to or any(narrowing.values())
    if undo and asked:
        raise click.UsageError("--undo takes only --reason.")
    if undo:
        done = books.perform(undo_reassignment, id=undo)
    elif not asked:
        _list(books, output_format)
        return
    elif tenant and to and (reason := given_reason()):
        done = books.perform(reassign, tenant=tenant, to=to, reason=reason, **narrowing)
    else:
        raise click.UsageError("To move calls, give --tenant, --to and --reason.")
    if not done.changed:
        say(UNCHANGED)
        return
    move, calls = done.reassignment, counted(done.moved_calls, "call")
    say(f"Moved {calls} back." if undo else f"Moved {calls} from {move.tenant} to {move.to}.")
    if done.cost_change:
        say(f"The tenants' prices differ, so charges changed by {signed_money(done.cost_change, books.billing)}.")
    say(*done.notes)
    if not undo:
        say(f"Calls that match and arrive later move too. To undo this: fleetmeter reassign --undo {move.id}")


def _list(books: Books, output_format: str) -> None:
    moves = books.perform(list_reassignments)
    if not moves and output_format == "table":
        say("No call has been reassigned. See `fleetmeter reassign --help`.")
        return
    schema = pa.schema({name: TIME if name in ("since", "until") else pa.string() for name in _LISTED})
    rows = pa.Table.from_pylist([{name: getattr(move, name) for name in _LISTED} for move in moves], schema)
    print_rows(rows, output_format, books.billing.zone)
