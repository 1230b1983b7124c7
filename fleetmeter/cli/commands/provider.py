from collections.abc import Iterator
from typing import Any
lazy from decimal import Decimal

import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import reason_option
from fleetmeter.cli.options import common_options
from fleetmeter.cli.output import say
lazy from fleetmeter.cli.price_text import amount, effect_lines, record_lines, time_text
lazy from fleetmeter_control.operations.prices import ModelSet, set_price
lazy from fleetmeter_core.errors import FleetmeterError
lazy from fleetmeter_core.events.finance import Billing
lazy from fleetmeter_core.price_book import Scope
lazy from fleetmeter_core.price_changes import capabilities_in
lazy from fleetmeter_core.times import time_zone
lazy from fleetmeter_producers.imports.cells import Conventions


@click.group("provider")
@common_options
def command() -> None:
    """Record what a provider's models can do and what they cost.

    \b
    fleetmeter provider model local smol --capabilities tools --context-window 128k --per-second 0.0004
    """


@command.command("model")
@click.argument("provider")
@click.argument("model")
@click.option("--capabilities", metavar="LIST", help="Such as tools,vision.")
@click.option("--context-window", metavar="TOKENS", help="Such as 128k, which is 128,000.")
@click.option("--per-second", metavar="AMOUNT", help="For each second from a call's send to its end.")
@click.option("--per-million-input", metavar="AMOUNT", help="For a million prompt tokens.")
@click.option("--per-million-cached", metavar="AMOUNT", help="For a million read from the cache. Else the input rate.")
@click.option("--per-million-cache-write", metavar="AMOUNT", help="For a million written to it. Else the input rate.")
@click.option("--per-million-output", metavar="AMOUNT", help="For a million reply tokens.")
@click.option(
    "--rate",
    "other_rates",
    multiple=True,
    metavar="NAME=AMOUNT",
    help="Any other, such as per_million_cache_write_1h=6, per_million_input_audio=32 or per_thousand_web_searches=10.",
)
@click.option("--currency", metavar="CODE", help="Of these rates, if not the books' own. See `fleetmeter fx`.")
@click.option("--above-input-tokens", metavar="TOKENS", help="Make these rates those of longer prompts alone.")
@click.option("--service-tier", metavar="NAME", help="Make them those of this tier, such as priority, batch or fast.")
@click.option("--region", metavar="NAME", help="Make them those of calls that chose this region.")
@click.option("--hours", metavar="HOURS", help="Make them those of these hours in UTC, such as 'Mon-Fri 09:00-17:00'.")
@click.option("--multiplier", metavar="NUMBER", help="With any of those four: a factor for all rates for tokens.")
@click.option("--same-as", metavar="MODEL", help="For a deployment: the model that it runs, and is priced as.")
@click.option("--tenant", help="For this tenant only.")
@click.option("--node", help="On this node only.")
@click.option("--from", "from_", metavar="WHEN", help="A date or a time in the billing zone.  [default: now]")
@reason_option
@with_books
def record_model(books: Books, other_rates: tuple[str, ...], **options: str | None) -> None:
    """Record a model and its price. Options left out keep their values, and `none` takes one away.

    A back-dated or corrected price re-prices the calls that it applies to.

    \b
    fleetmeter provider model local smol --capabilities tools --context-window 128k --per-second 0.0004
    fleetmeter provider model openai gpt-5 --per-million-input 1.25 --per-million-output 10 --from 2026-12-01
    fleetmeter provider model openai gpt-5 --service-tier priority --multiplier 2 --from 2026-12-01
    """

    stated = {name: _value(name, text) for name, text in options.items() if text is not None}
    rates = {name: stated.pop(name) for name in list(stated) if name.startswith("per_")}
    for name, rate in map(_named_rate, other_rates):
        if rates.setdefault(name, rate) != rate:
            raise click.UsageError(f"{name} is given twice.")
    done = books.perform(set_price, rates=rates, **stated)
    say(*_description(done, books.billing), *effect_lines(done.effect, books.billing))


def _value(name: str, text: str) -> Any:
    option = f"--{name.replace('_', '-')}"
    match name:
        case "capabilities":
            return capabilities_in(text)
        case "currency":
            return text.upper()
        case "service_tier" | "region":
            return text.lower()
        case "same_as":
            return None if text.lower() == "none" else text
        case "context_window" | "above_input_tokens":
            try:
                return Conventions(time_zone("UTC"), decimal_mark=".").size(text)
            except ValueError:
                raise FleetmeterError(f"{option}: {text!r} is not a number of tokens, such as 8192 or 128k.") from None
    return amount(text, option) if name.startswith("per_") or name == "multiplier" else text


def _named_rate(text: str) -> tuple[str, Decimal | None]:
    name, sign, rate = text.partition("=")
    if not sign:
        raise click.UsageError(f"--rate: {text!r} is not NAME=AMOUNT, such as per_thousand_web_searches=10.")
    return name.replace("-", "_"), amount(rate, f"--rate {name}")


def _description(done: ModelSet, billing: Billing) -> Iterator[str]:
    until = f" until {time_text(done.until, billing)}, when another price takes over" if done.until else ""
    yield f"{Scope(*done.price.subject).text}, from {time_text(done.price.valid_from, billing)}{until}:"
    yield from record_lines(done.price, billing)
    for wider in done.follows:
        yield f"  for any other rate it follows {Scope(*wider.subject).text}"
