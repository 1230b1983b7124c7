from typing import Any

import click
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import reason_option
from fleetmeter.cli.options import common_options
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter.cli.price_text import time_text
lazy from fleetmeter_control.operations.keys import NewKey, create_key, revoke_key, rotate_key
lazy from fleetmeter_core.keys import without_secret
lazy from fleetmeter_core.tags import tags_of
lazy from fleetmeter_warehouse.reports.keys import key_list

_ALLOWANCE = click.IntRange(1, 10**12)


@click.group("key")
@common_options
def command() -> None:
    """Create, list, rotate and revoke keys. From the first key on, every proxy and the API ask for one.

    \b
    fleetmeter key create --tenant acme
    """


@command.command("create")
@click.option("--tenant", help="Calls with this key are this tenant's, and it sees no other tenant's data.")
@click.option(
    "--role",
    type=click.Choice(["tenant", "tenant-admin", "node", "read-only", "finance", "admin"]),
    default="tenant",
    show_default=True,
    help="Only the role tenant can call a model. A tenant-admin makes its tenant's keys, finance prices and closes, "
    "and a node's key is for a proxy or another sender of events.",
)
@click.option("--name", help="A note to tell it from others, such as who has it.")
@click.option("--user", help="Calls with this key are this user's, whatever their client says.")
@click.option(
    "--tag", "tags", multiple=True, metavar="NAME=VALUE", help="A tag for each of its calls. May be repeated."
)
@click.option("--models", metavar="LIST", help="The only models that it may call, such as 'gpt-5-mini,qwen*'.")
@click.option("--expires", metavar="WHEN", help="A span from now such as 90d, a date or a time.")
@click.option("--rpm", type=_ALLOWANCE, metavar="N", help="Requests a minute.")
@click.option("--tpm", type=_ALLOWANCE, metavar="N", help="Tokens a minute.")
@click.option("--concurrency", type=_ALLOWANCE, metavar="N", help="Calls at once.")
@reason_option
@with_books
def create(books: Books, tags: tuple[str, ...], models: str | None, **fields: Any) -> None:
    """Create a key and print it. Only its hash is kept, so it cannot be shown again.

    \b
    export OPENAI_API_KEY=$(fleetmeter key create --tenant acme --name ci)
    fleetmeter key create --tenant acme --user user-1042 --tag project=atlas --models 'qwen*' --expires 90d
    fleetmeter key create --role admin
    """

    try:
        named_tags = tags_of(tags)
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--tag") from None
    listed = None if models is None else tuple(name.strip() for name in models.split(","))
    new = books.perform(create_key, tags=named_tags, models=listed, **fields)
    _show(new)
    if new.is_first:
        say("It is the first, so from now on every proxy, the API and the dashboard ask for a key.", err=True)


@command.command("rotate")
@click.argument("key_id", metavar="ID")
@click.option("--overlap", default="24h", show_default=True, metavar="SPAN", help="How long the old key still works.")
@click.option("--expires", metavar="WHEN", help="A span from now, a date or a time.  [default: as the old key]")
@reason_option
@with_books
def rotate(books: Books, key_id: str, overlap: str, expires: str | None) -> None:
    """Replace a key, and print the new one. It has the old one's role, labels, limits and budgets.

    \b
    fleetmeter key rotate fm_3fa09c41d2 --overlap 7d
    """

    new = books.perform(rotate_key, id=without_secret(key_id), overlap=overlap, expires=expires)
    _show(new)
    old = new.replaced
    end = min(filter(None, (old.revoked_at, old.expires_at))).replace(microsecond=0)
    fate = f"works until {time_text(end, books.billing)}" if old.state == "valid" else "is revoked"
    say(f"Key {old.id} {fate}.", err=True)


def _show(new: NewKey) -> None:
    click.echo(new.secret)
    say(f"That is key {new.id}. Keep it now: it cannot be shown again.", err=True)


@command.command("list")
@click.option("--tenant", help="Only this tenant's keys.")
@format_option
@with_books
def list_keys(books: Books, tenant: str | None, output_format: str) -> None:
    """Show every key, the revoked ones too, and when each was last used.

    \b
    fleetmeter key list
    """

    rows = books.report("/v1/keys", key_list, tenant).rows
    if output_format == "table" and len(rows):
        empty = (name for name in rows.column_names if rows[name].null_count == len(rows))
        rows = rows.drop_columns([name for name in empty if name != "last_used_at"])
        whole_seconds = {
            name: pc.floor_temporal(rows[name], unit="second") for name in rows.column_names if "_at" in name
        }
        rows = pa.table({name: rows[name] for name in rows.column_names} | whole_seconds)
    print_rows(rows, output_format, books.billing.zone)


@command.command("revoke")
@click.argument("key_id", metavar="ID")
@reason_option
@with_books
def revoke(books: Books, key_id: str) -> None:
    """Revoke a key, given its id or the key itself. Calls that it has begun run to their end.

    \b
    fleetmeter key revoke fm_3fa09c41d2
    """

    done = books.perform(revoke_key, id=without_secret(key_id))
    say(f"Key {done.key.id!r} {'is revoked' if done.changed else 'was revoked before, so nothing changed'}.")
