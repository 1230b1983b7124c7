from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import common_options, with_settings
from fleetmeter.cli.output import format_option, print_rows, reading

if TYPE_CHECKING:
    from fleetmeter_core.events.admission import Role
    from fleetmeter_core.settings import Settings


@click.group("key")
@common_options
def command() -> None:
    """Create, list and revoke keys. From the first key on, every proxy and the API ask for one.

    \b
    fleetmeter key create --tenant acme
    """


@command.command("create")
@click.option("--tenant", help="Calls with this key are this tenant's, and it sees no other tenant's data.")
@click.option(
    "--role",
    type=click.Choice(["tenant", "node", "read-only", "admin"]),
    default="tenant",
    show_default=True,
    help="A node's key is for a proxy or another sender of events. Only a tenant's key can call a model.",
)
@click.option("--name", help="A note to tell it from others, such as who has it.")
@with_settings
def create(settings: "Settings", tenant: str | None, role: "Role", name: str | None) -> None:
    """Create a key and print it. Only its hash is kept, so it cannot be shown again.

    \b
    export OPENAI_API_KEY=$(fleetmeter key create --tenant acme --name ci)
    fleetmeter key create --role admin
    """
    from fleetmeter_control.operations.store import Writer
    from fleetmeter_core.events.admission import Key
    from fleetmeter_core.keys import mint_key

    if (role == "tenant") != (tenant is not None):
        raise click.UsageError("Give either --tenant NAME, or --role node, read-only or admin.")
    key, secret = mint_key(role, tenant=tenant, name=name)
    with Writer(settings) as writer:
        is_first = not writer.step.ledger.snapshot().controls(Key)
        writer.store_events([key])
    click.echo(secret)
    click.echo(f"That is key {key.id}. Keep it now: it cannot be shown again.", err=True)
    if is_first:
        click.echo("It is the first, so from now on every proxy, the API and the dashboard ask for a key.", err=True)


@command.command("list")
@format_option
@with_settings
def list_keys(settings: "Settings", output_format: str) -> None:
    """Show every key, the revoked ones too.

    \b
    fleetmeter key list
    """
    import pyarrow as pa

    from fleetmeter_core.events.admission import Key, KeyRevocation
    from fleetmeter_warehouse.schema import TIME

    with reading(settings) as reader:
        keys = reader.snapshot.controls(Key)
        revoked_at = {event.key_id: event.set_at for event in reversed(reader.snapshot.controls(KeyRevocation))}
    texts = {
        name: pa.array([getattr(key, name) for key in keys], pa.string()) for name in ("id", "role", "tenant", "name")
    }
    times = {"created_at": [key.set_at for key in keys], "revoked_at": [revoked_at.get(key.id) for key in keys]}
    rows = pa.table(texts | {name: pa.array(values, TIME) for name, values in times.items()})
    print_rows(rows, output_format, settings.billing.zone)


@command.command("revoke")
@click.argument("key_id", metavar="ID")
@with_settings
def revoke(settings: "Settings", key_id: str) -> None:
    """Revoke a key, given its id or the key itself. Calls that it has begun run to their end.

    \b
    fleetmeter key revoke fm_3fa09c41d2
    """
    from fleetmeter.ledgers import open_ledger
    from fleetmeter_control.operations.store import Writer
    from fleetmeter_core.errors import FleetmeterError
    from fleetmeter_core.events.admission import Key, KeyRevocation
    from fleetmeter_core.keys import digest_of

    digest = digest_of(key_id.encode(errors="replace"))
    keys = [key for key in open_ledger(settings).snapshot().controls(Key) if key.id == key_id or key.digest == digest]
    if not keys:
        # What was typed may be a secret, so it is not repeated.
        raise FleetmeterError("There is no such key. `fleetmeter key list` shows their ids.")
    with Writer(settings) as writer:
        writer.store_events([KeyRevocation(key_id=key.id) for key in keys])
    click.echo(f"Key {keys[0].id!r} is revoked.")
