from typing import Any

import click
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, reason_option
from fleetmeter.cli.options import Command, common_options
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter.cli.price_text import amount
lazy from fleetmeter_control.operations.budgets import remove_budget, set_budget
lazy from fleetmeter_core.budgets import name_of
lazy from fleetmeter_core.keys import without_secret
lazy from fleetmeter_core.policy import policy_of
lazy from fleetmeter_core.text import money_text
lazy from fleetmeter_warehouse.reports.budgets import booked_budget_rows
lazy from fleetmeter_warehouse.reports.reader import Reader

_WHICH_BUDGET = (
    click.option("--tenant", help="Whose budget it is."),
    click.option("--job", help="One of the tenant's jobs, as its calls name it in X-Fleetmeter-Job."),
    click.option("--user", help="Or one of its users."),
    click.option(
        "--key",
        "key_id",
        metavar="ID",
        callback=lambda ctx, option, text: text and without_secret(text),
        help="Or one of its keys. Then --tenant may be left out.",
    ),
    click.option(
        "--per",
        type=click.Choice(["total", "day", "month"]),
        default="total",
        show_default=True,
        help="Days and months are those of the billing zone. A tenant can have one budget of each kind.",
    ),
)


def _which_budget(function: Command) -> Command:
    for option in reversed(_WHICH_BUDGET):
        function = option(function)
    return function


@click.group("budget")
@common_options
def command() -> None:
    """Limit what a tenant, a job, a user or a key may spend. A call under a spent budget gets 402.

    \b
    fleetmeter budget set --tenant acme --limit 500 --per month
    """


@command.command("set")
@_which_budget
@click.option("--limit", required=True, metavar="AMOUNT", help="In the billing currency, such as 5 or 0.25.")
@reason_option
@with_books
def set_limit(books: Books, limit: str, **which: Any) -> None:
    """Set a budget, or change its limit. What was already spent in the period counts.

    \b
    fleetmeter budget set --tenant acme --job nightly --limit 5 --per day
    fleetmeter budget set --tenant acme --user kim --limit 50 --per month
    """

    if (number := amount(limit, "--limit")) is None:
        raise click.UsageError("--limit needs an amount. `fleetmeter budget remove` lifts a budget.")
    done = books.perform(set_budget, limit=number, **which)
    currency = books.billing.currency
    limit, spent = (money_text(it, currency, like=number) for it in (number, done.spent))
    say(f"The {name_of(done.budget)} is {limit} {currency}, of which {spent} is spent.")
    say(*[UNCHANGED] * (not done.changed))
    say(*done.notes, err=True)


@command.command("remove")
@_which_budget
@reason_option
@with_books
def remove(books: Books, **which: Any) -> None:
    """Lift a budget.

    \b
    fleetmeter budget remove --tenant acme --per month
    """

    done = books.perform(remove_budget, **which)
    say(f"The {name_of(done.budget)} is lifted.", *[UNCHANGED] * (not done.changed))


@command.command("list")
@click.option("--tenant", help="Only this tenant's budgets.")
@format_option
@with_books
def list_budgets(books: Books, tenant: str | None, output_format: str) -> None:
    """Show each budget, and what the ledger says is spent of it.

    \b
    fleetmeter budget list --format json
    """

    rows = books.report("/v1/budgets", _booked, tenant).rows
    rows, billing = rows.select([name for name in rows.column_names if name != "held"]), books.billing
    print_rows(rows, output_format, billing.zone, dict.fromkeys(("spent", "remaining"), billing.currency))


def _booked(reader: Reader, tenant: str | None) -> pa.Table:
    budgets = [budget for budget in policy_of(reader.snapshot).budgets if tenant in (None, budget.tenant)]
    return booked_budget_rows(reader.snapshot, budgets)
