from collections.abc import Iterator
from typing import Any
lazy from datetime import UTC, datetime

import click

from fleetmeter.cli.changes import open_writer, reason_option
from fleetmeter.cli.options import common_options, with_settings
from fleetmeter.cli.output import say
lazy from fleetmeter.cli.price_text import amount, effect_lines, optional_time, record_lines, time_text
lazy from fleetmeter_control.operations.prices import set_prices
lazy from fleetmeter_core.errors import FleetmeterError
lazy from fleetmeter_core.events.finance import Billing
lazy from fleetmeter_core.price_book import PriceBook, Scope
lazy from fleetmeter_core.price_changes import PriceChange, capabilities_in, charges_alike
lazy from fleetmeter_core.settings import Settings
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
@click.option("--above-input-tokens", metavar="TOKENS", help="Make these token rates those of longer prompts alone.")
@click.option("--tenant", help="For this tenant only.")
@click.option("--node", help="On this node only.")
@click.option("--from", "start", metavar="WHEN", help="A date or a time in the billing zone.  [default: now]")
@reason_option
@with_settings
def record_model(
    settings: Settings,
    provider: str,
    model: str,
    tenant: str | None,
    node: str | None,
    start: str | None,
    **options: str | None,
) -> None:
    """Record a model and its price. Options left out keep their values, and `none` takes one away.

    A back-dated or corrected price re-prices the calls that it applies to.

    \b
    fleetmeter provider model local smol --capabilities tools --context-window 128k --per-second 0.0004
    fleetmeter provider model openai gpt-5 --per-million-input 1.25 --per-million-output 10 --from 2026-12-01
    """

    stated = {name: _value(name, text) for name, text in options.items() if text is not None}
    threshold = stated.pop("above_input_tokens", None)
    with open_writer(settings) as writer:
        billing = writer.snapshot.billing
        change = PriceChange(
            Scope(provider, model, tenant, node), optional_time("--from", start, billing), stated, threshold
        )
        done = set_prices(writer, [change])
    say(*_description(change, writer.snapshot.price_book, billing), *effect_lines(done, [change], writer))


def _value(name: str, text: str) -> Any:

    option = f"--{name.replace('_', '-')}"
    if name == "capabilities":
        return capabilities_in(text)
    if name.startswith("per_"):
        return amount(text, option)
    try:
        return Conventions(time_zone("UTC"), decimal_mark=".").size(text)
    except ValueError:
        raise FleetmeterError(f"{option}: {text!r} is not a number of tokens, such as 8192 or 128k.") from None


def _description(change: PriceChange, book: PriceBook, billing: Billing) -> Iterator[str]:

    price = book.record_at(change.scope, change.valid_from or datetime.now(UTC))
    assert price
    later = (other for other in book.histories[change.scope] if other.valid_from > price.valid_from)
    successor = next((other for other in later if not charges_alike(price, other)), None)
    until = f" until {time_text(successor.valid_from, billing)}, when another price takes over" if successor else ""
    yield f"{change.scope.text}, from {time_text(price.valid_from, billing)}{until}:"
    yield from record_lines(price, billing)
