import click
lazy import pyarrow as pa

from fleetmeter.cli.changes import open_writer, reason_option
from fleetmeter.cli.options import common_options, with_settings
from fleetmeter.cli.output import format_option, print_rows, reading
lazy from fleetmeter_control.operations.keys import create_key, revoke_key
lazy from fleetmeter_core.events.admission import Key, KeyRevocation, Role
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_core.tags import tags_of
lazy from fleetmeter_warehouse.schema import TAGS, TIME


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
@click.option("--user", help="Calls with this key are this user's, whatever their client says.")
@click.option(
    "--tag", "tags", multiple=True, metavar="NAME=VALUE", help="A tag for each of its calls. May be repeated."
)
@reason_option
@with_settings
def create(
    settings: Settings, tenant: str | None, role: Role, name: str | None, user: str | None, tags: tuple[str, ...]
) -> None:
    """Create a key and print it. Only its hash is kept, so it cannot be shown again.

    \b
    export OPENAI_API_KEY=$(fleetmeter key create --tenant acme --name ci)
    fleetmeter key create --tenant acme --user user-1042 --tag project=atlas
    fleetmeter key create --role admin
    """

    if (role == "tenant") != (tenant is not None):
        raise click.UsageError("Give either --tenant NAME, or --role node, read-only or admin.")
    try:
        named_tags = tags_of(tags)
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--tag") from None
    with open_writer(settings) as writer:
        key, secret, is_first = create_key(writer, role, tenant=tenant, name=name, user=user, tags=named_tags)
    click.echo(secret)
    click.echo(f"That is key {key.id}. Keep it now: it cannot be shown again.", err=True)
    if is_first:
        click.echo("It is the first, so from now on every proxy, the API and the dashboard ask for a key.", err=True)


@command.command("list")
@format_option
@with_settings
def list_keys(settings: Settings, output_format: str) -> None:
    """Show every key, the revoked ones too.

    \b
    fleetmeter key list
    """

    with reading(settings) as reader:
        keys = reader.snapshot.controls(Key)
        revoked_at = {event.key_id: event.when for event in reversed(reader.snapshot.controls(KeyRevocation))}
    texts = {
        name: pa.array([getattr(key, name) for key in keys], pa.string()) for name in ("id", "role", "tenant", "name")
    }
    times = {"created_at": [key.when for key in keys], "revoked_at": [revoked_at.get(key.id) for key in keys]}
    labels = {
        "user": pa.array([key.user for key in keys], pa.string()),
        "tags": pa.array([key.tags for key in keys], TAGS),
    }
    rows = pa.table(texts | {name: pa.array(values, TIME) for name, values in times.items()} | labels)
    print_rows(rows, output_format, reader.snapshot.billing.zone)


@command.command("revoke")
@click.argument("key_id", metavar="ID")
@reason_option
@with_settings
def revoke(settings: Settings, key_id: str) -> None:
    """Revoke a key, given its id or the key itself. Calls that it has begun run to their end.

    \b
    fleetmeter key revoke fm_3fa09c41d2
    """

    with open_writer(settings, create=False) as writer:
        key, was_valid = revoke_key(writer, key_id)
    click.echo(
        f"Key {key.id!r} is revoked." if was_valid else f"Key {key.id!r} was revoked before, so nothing changed."
    )
