from typing import Literal

import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, reason_option
from fleetmeter.cli.options import common_options
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter_control.alerts.receivers import receiver_list
lazy from fleetmeter_control.operations.alerts import add_receiver, remove_receiver, try_receivers


@click.group("alert")
@common_options
def command() -> None:
    """Send alerts about budgets, spend, nodes and the pipeline to a webhook or to Slack.

    \b
    fleetmeter alert add --url https://ops.example.com/fleetmeter
    """


@command.command("add")
@click.option("--url", required=True, help="A webhook's, or that of one of Slack's incoming webhooks.")
@click.option("--slack/--webhook", default=None, help="The form of the messages.  [default: by the URL's host]")
@click.option("--name", help="A note to tell it from others.")
@reason_option
@with_books
def add(books: Books, url: str, slack: bool | None, name: str | None) -> None:
    """Name a receiver, and print the secret that a webhook's messages are signed with.

    \b
    fleetmeter alert add --url https://ops.example.com/fleetmeter --name on-call
    """

    format: Literal["slack", "webhook"] | None = None if slack is None else "slack" if slack else "webhook"
    added = books.perform(add_receiver, url=url, format=format, name=name)
    if added.secret:
        click.echo(added.secret)
    gets = "alerts signed with that secret" if added.secret else "alerts in Slack's form"
    say(f"Receiver {added.id} gets {gets}. Try it with `fleetmeter alert test`.", err=True)
    say(*[UNCHANGED] * (not added.changed), err=True)


@command.command("list")
@format_option
@with_books
def list_receivers(books: Books, output_format: str) -> None:
    """Show each receiver, how many messages wait for it, and why.

    \b
    fleetmeter alert list
    """

    print_rows(books.report("/v1/receivers", receiver_list).rows, output_format, books.billing.zone)


@command.command("remove")
@click.argument("receiver_id", metavar="ID")
@reason_option
@with_books
def remove(books: Books, receiver_id: str) -> None:
    """Stop sending alerts to a receiver, and delete its URL and its secret.

    \b
    fleetmeter alert remove rc_3fa09c41d2
    """

    done = books.perform(remove_receiver, id=receiver_id)
    say(f"Receiver {done.id} is removed.", *[UNCHANGED] * (not done.changed))


@command.command("test")
@click.argument("receiver_id", metavar="[ID]", required=False)
@with_books
def try_them(books: Books, receiver_id: str | None) -> None:
    """Send a test alert to a receiver, or to all. It goes from this machine, or with --api from the API's.

    \b
    fleetmeter alert test
    """

    trials = books.perform(try_receivers, id=receiver_id)
    for trial in trials:
        say(f"Receiver {trial.id} {f'did not take it. {trial.failure}' if trial.failure else 'took the test alert.'}")
    if any(trial.failure for trial in trials):
        raise click.exceptions.Exit(1)
