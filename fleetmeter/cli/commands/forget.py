import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import reason_option
from fleetmeter.cli.output import say
lazy from fleetmeter_control.operations.erasure import forget_user
lazy from fleetmeter_core.text import counted


@click.command("forget")
@click.option("--user", required=True, help="The user, exactly as `usage --by user` shows them.")
@click.option("--dry-run", is_flag=True, help="Count the user's calls, and change nothing.")
@reason_option
@with_books
def command(books: Books, user: str, dry_run: bool) -> None:
    """Take a user's name out of every file, for good.

    Their calls stay, with no user, so totals and statements do not change. Calls that arrive later lose the name too.

    \b
    fleetmeter forget --user user-1042 --reason "Request 2291"
    """

    done = books.perform(forget_user, user=user)
    calls = counted(done.calls, "call")
    if dry_run:
        say(f"This would take the user out of {calls}. Nothing changed.")
    elif done.changed or done.calls:
        say(f"Forgot the user of {calls}.", *done.notes)
    else:
        say("This user was already forgotten.", *done.notes)
