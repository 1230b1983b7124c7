from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, reason_option
from fleetmeter.cli.output import say
from fleetmeter.cli.tenant_terms import change_terms, terms_options
lazy from fleetmeter_control.operations.tenants import TenantRules, get_tenant, set_tenant

ANY, LOCAL, NONE = "any", "local", "none"


def _limit_option(name: str, kind: type[int | float], help_: str) -> Callable[[Any], Any]:
    def read(ctx: click.Context, option: click.Parameter, text: str | None) -> int | float | str | None:
        try:
            return text if text in (None, NONE) else kind(text)
        except ValueError:
            raise click.BadParameter(f"give a {'whole ' * (kind is int)}number, or {NONE}") from None

    return click.option(name, metavar="N", callback=read, help=f"{help_}, or {NONE}.")


@click.command("tenant")
@click.argument("tenant")
@click.option("--models", metavar="NAMES", help=f"With commas between them, or {ANY}. In a name, * is any text.")
@_limit_option("--rpm", int, "Requests a minute")
@_limit_option("--tpm", int, "Tokens a minute, in and out")
@_limit_option("--concurrency", int, "Calls at once")
@_limit_option("--weight", float, "Its turns in a queue, where others have 1")
@terms_options
@reason_option
@with_books
def command(books: Books, tenant: str, providers: list[str], models: str | None, **limits: Any) -> None:
    """Say what a tenant may use and on what terms, or show it. What you leave out stays as it is.

    \b
    fleetmeter tenant acme --data local
    fleetmeter tenant acme --data anthropic,openai
    fleetmeter tenant acme --models 'gpt-5-mini,llama*' --rpm 600 --tpm 200000 --concurrency 8
    fleetmeter tenant batch --weight 0.1
    fleetmeter tenant acme --data any --models any --rpm none
    fleetmeter tenant acme --cost-center research --markup -10 --from 2026-12-01
    """

    terms = {name: limits.pop(name) for name in ("markup", "cost_center", "start")}
    asked = {name: None if value == NONE else value for name, value in limits.items() if value is not None}
    if providers:
        asked["providers"] = None if providers == [ANY] else tuple(name for name in providers if name != LOCAL)
    if models is not None:
        asked["models"] = None if models == ANY else tuple(dict.fromkeys(name.strip() for name in models.split(",")))
    rules = books.perform(set_tenant, tenant=tenant, **asked) if asked else None
    lines, terms_changed = change_terms(books, tenant, **terms)
    rules = rules or books.perform(get_tenant, tenant=tenant)
    is_repeat = (bool(asked) or any(terms.values())) and not (rules.changed or terms_changed)
    say(*_described(rules), *lines, *[UNCHANGED] * is_repeat)
    say(*rules.notes, err=True)


def _described(rules: TenantRules) -> list[str]:
    where = "any provider" if rules.providers is None else f"{', '.join(('local models', *rules.providers))} only"
    lines = [f"Tenant {rules.tenant} may use {where}."]
    if rules.models is not None:
        lines.append(f"Models: {', '.join(rules.models) or NONE}.")
    limits = {"requests a minute": rules.rpm, "tokens a minute": rules.tpm, "calls at once": rules.concurrency}
    if stated := [f"{limit:,} {words}" for words, limit in limits.items() if limit]:
        lines.append(f"Limits: {', '.join(stated)}.")
    if rules.weight:
        lines.append(f"Weight in a queue: {rules.weight:g}.")
    return lines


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
