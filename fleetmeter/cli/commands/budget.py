import click

from fleetmeter.cli.changes import UNCHANGED, open_writer, reason_option
from fleetmeter.cli.options import common_options, with_settings
from fleetmeter.cli.output import format_option, print_rows, reading, say
lazy from fleetmeter.cli.price_text import amount
lazy from fleetmeter_control.operations.budgets import remove_budget, set_budget
lazy from fleetmeter_core.budgets import name_of
lazy from fleetmeter_core.events.admission import Period
lazy from fleetmeter_core.policy import policy_of
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_core.text import money_text
lazy from fleetmeter_warehouse.reports.budgets import booked_budget_rows
lazy from fleetmeter_warehouse.reports.near_misses import near_misses

tenant_option = click.option("--tenant", required=True, help="Whose budget it is.")
job_option = click.option("--job", help="One of the tenant's jobs, as its calls name it in X-Fleetmeter-Job.")
per_option = click.option(
    "--per",
    type=click.Choice(["total", "day", "month"]),
    default="total",
    show_default=True,
    help="Days and months are those of the billing zone. A tenant can have one budget of each kind.",
)


@click.group("budget")
@common_options
def command() -> None:
    """Limit what a tenant or a job may spend. A call under a spent budget gets 402.

    \b
    fleetmeter budget set --tenant acme --limit 500 --per month
    """


@command.command("set")
@tenant_option
@job_option
@click.option("--limit", required=True, metavar="AMOUNT", help="In the billing currency, such as 5 or 0.25.")
@per_option
@reason_option
@with_settings
def set_limit(settings: Settings, tenant: str, job: str | None, per: Period, limit: str) -> None:
    """Set a budget, or change its limit. What was already spent in the period counts.

    \b
    fleetmeter budget set --tenant acme --job nightly --limit 5 --per day
    """

    if (number := amount(limit, "--limit")) is None:
        raise click.UsageError("--limit needs an amount. `fleetmeter budget remove` lifts a budget.")
    with open_writer(settings) as writer:
        budget, changed, spent = set_budget(writer, tenant, job, per, number)
    money = f"{money_text(number)} {writer.snapshot.billing.currency}"
    say(f"The {name_of(budget)} is {money}, of which {money_text(spent)} is spent.", *[UNCHANGED] * (not changed))
    say(*near_misses(writer.ledger, "tenant", [tenant]), err=True)


@command.command("remove")
@tenant_option
@job_option
@per_option
@reason_option
@with_settings
def remove(settings: Settings, tenant: str, job: str | None, per: Period) -> None:
    """Lift a budget.

    \b
    fleetmeter budget remove --tenant acme --per month
    """

    with open_writer(settings, create=False) as writer:
        lifted = remove_budget(writer, tenant, job, per)
    say(f"The {name_of(lifted)} is lifted.")


@command.command("list")
@click.option("--tenant", help="Only this tenant's budgets.")
@format_option
@with_settings
def list_budgets(settings: Settings, tenant: str | None, output_format: str) -> None:
    """Show each budget, and what the ledger says is spent of it.

    \b
    fleetmeter budget list --format json
    """

    with reading(settings) as reader:
        budgets = [budget for budget in policy_of(reader.snapshot).budgets if tenant in (None, budget.tenant)]
        print_rows(booked_budget_rows(reader.snapshot, budgets), output_format, reader.snapshot.billing.zone)
