from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import common_options, with_settings
from fleetmeter.cli.output import format_option, harmless, print_rows, reading, say

if TYPE_CHECKING:
    from fleetmeter_core.events.admission import Budget
    from fleetmeter_core.settings import Settings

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
@with_settings
def set_budget(settings: "Settings", limit: str, **fields: str | None) -> None:
    """Set a budget, or change its limit. What was already spent in the period counts.

    \b
    fleetmeter budget set --tenant acme --job nightly --limit 5 --per day
    """
    from fleetmeter.cli.near_misses import near_misses
    from fleetmeter.cli.price_text import amount
    from fleetmeter_control.operations.store import Writer
    from fleetmeter_core.budgets import name_of
    from fleetmeter_core.text import money_text
    from fleetmeter_warehouse.reports.budgets import booked_budget_rows

    if (number := amount(limit, "--limit")) is None:
        raise click.UsageError("--limit needs an amount. `fleetmeter budget remove` lifts a budget.")
    budget = _budget({**fields, "limit": number})
    with Writer(settings) as writer:
        writer.store_events([budget])
        spent = booked_budget_rows(writer.step.ledger.snapshot(), [budget])["spent"][0].as_py()
    money = f"{money_text(number)} {settings.billing.currency}"
    say(f"The {name_of(budget)} is {money}, of which {money_text(spent)} is spent.")
    say(*near_misses(writer.step.ledger, "tenant", [budget.tenant]), err=True)


@command.command("remove")
@tenant_option
@job_option
@per_option
@with_settings
def remove_budget(settings: "Settings", **fields: str | None) -> None:
    """Lift a budget.

    \b
    fleetmeter budget remove --tenant acme --per month
    """
    from fleetmeter.ledgers import open_ledger
    from fleetmeter_control.operations.store import Writer
    from fleetmeter_core.budgets import name_of
    from fleetmeter_core.errors import FleetmeterError
    from fleetmeter_core.policy import policy_of

    lifted = _budget({**fields, "limit": None})
    standing = policy_of(open_ledger(settings).snapshot()).budgets_by_tenant.get(lifted.tenant, [])
    periods = [budget.per for budget in standing if budget.job == lifted.job]
    if lifted.per not in periods:
        advice = f"Give --per {' or '.join(periods)}." if periods else "See `fleetmeter budget list`."
        raise FleetmeterError(harmless(f"There is no {name_of(lifted)}. {advice}"))
    with Writer(settings) as writer:
        writer.store_events([lifted])
    say(f"The {name_of(lifted)} is lifted.")


@command.command("list")
@click.option("--tenant", help="Only this tenant's budgets.")
@format_option
@with_settings
def list_budgets(settings: "Settings", tenant: str | None, output_format: str) -> None:
    """Show each budget, and what the ledger says is spent of it.

    \b
    fleetmeter budget list --format json
    """
    from fleetmeter_core.policy import policy_of
    from fleetmeter_warehouse.reports.budgets import booked_budget_rows

    with reading(settings) as reader:
        budgets = [budget for budget in policy_of(reader.snapshot).budgets if tenant in (None, budget.tenant)]
        print_rows(booked_budget_rows(reader.snapshot, budgets), output_format, settings.billing.zone)


def _budget(fields: dict[str, object]) -> "Budget":
    import msgspec

    from fleetmeter_core.events.admission import Budget

    try:
        return msgspec.convert(fields, Budget)
    except msgspec.ValidationError as error:
        raise click.UsageError(str(error).replace("`$.", "`--")) from None
