from pathlib import Path

import click

from fleetmeter.cli.changes import UNCHANGED, open_writer, reason_option
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say
lazy from fleetmeter.ledgers import open_ledger
lazy from fleetmeter_control.operations.tenants import set_data_rule
lazy from fleetmeter_core.policy import policy_of
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_warehouse.reports.near_misses import near_misses

ANY, LOCAL = "any", "local"


@click.command("tenant")
@click.argument("tenant")
@reason_option
@with_settings
def command(settings: Settings, tenant: str, providers: list[str]) -> None:
    """Say where a tenant's prompts may go, or show it. Local models are always allowed, and the rest get 403.

    \b
    fleetmeter tenant acme --data local
    fleetmeter tenant acme --data anthropic,openai
    fleetmeter tenant acme --data any
    """

    changed = True
    if providers:
        named = None if providers == [ANY] else tuple(name for name in providers if name != LOCAL)
        with open_writer(settings) as writer:
            changed = set_data_rule(writer, tenant, named)
    ledger = writer.ledger if providers else open_ledger(settings)
    allowed = policy_of(ledger.snapshot()).providers_by_tenant.get(tenant)
    where = "any provider" if allowed is None else f"{', '.join(('local models', *allowed))} only"
    say(f"Tenant {tenant} may use {where}.", *[UNCHANGED] * (not changed))
    say(*near_misses(ledger, "tenant", [tenant]), err=True)


def _split_data(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Here --data names providers. A value with a slash is still the data folder, as for every other command."""
    providers: list[str] = []
    for value in values:
        if "/" in value:
            assert _folder_option.callback
            _folder_option.callback(ctx, _folder_option, value)
        elif value not in (ANY, LOCAL) and Path(value, "ledger").is_dir():
            raise click.BadParameter(f"{value!r} could be a provider or the data folder. Write the folder as ./{value}")
        else:
            providers += [name.strip() for name in value.split(",")]
    if "" in providers or (ANY in providers and len(providers) > 1):
        raise click.BadParameter(f"give {LOCAL}, {ANY}, or providers' names with commas between them")
    return list(dict.fromkeys(providers))


_folder_option = next(option for option in command.params if option.name == "data")
command.params[command.params.index(_folder_option)] = click.Option(
    ["--data", "providers"],
    multiple=True,
    metavar="PROVIDERS",
    callback=_split_data,
    help="local, any, or providers with commas between them. A path with a slash is the data folder.",
)
