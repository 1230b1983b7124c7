lazy from dataclasses import asdict

import click
lazy import pyarrow as pa

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.changes import UNCHANGED, reason_option
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter.cli.price_text import amount, repricing_text, time_text
lazy from fleetmeter_control.operations.exchange_rates import (
    RatePeriod,
    list_exchange_rates,
    set_exchange_rate,
    undo_exchange_rate,
)
lazy from fleetmeter_core.events.fields import EARLIEST_TIME
lazy from fleetmeter_core.events.finance import Billing
lazy from fleetmeter_warehouse.schema import MONEY, TIME


@click.command("fx")
@click.argument("currency", required=False)
@click.argument("rate", required=False)
@click.option("--from", "start", metavar="WHEN", help="[default: all time for a currency's first rate, else now]")
@reason_option
@format_option
@with_books
def command(books: Books, currency: str | None, rate: str | None, start: str | None, output_format: str) -> None:
    """Say what one unit of a currency is worth in the books' own. Without a RATE, list the rates.

    Prices and reported costs in that currency are converted at the rate that holds when a call ends. A RATE of `none`
    withdraws the rate that holds at --from, by default the latest.

    \b
    fleetmeter fx USD 0.92
    fleetmeter fx USD 0.94 --from 2026-12-01 --reason "December's reference rate"
    """

    currency = currency and currency.upper()
    if currency is None or rate is None:
        if start:
            raise click.UsageError("--from needs a CURRENCY and a RATE.")
        _print(books.perform(list_exchange_rates, currency=currency), output_format, books.billing)
        return
    if (worth := amount(rate, "RATE")) is None:
        done = books.perform(undo_exchange_rate, currency=currency, from_=start)
    else:
        done = books.perform(set_exchange_rate, currency=currency, rate=worth, from_=start)
    _print(done.rates, "table", books.billing)
    say(repricing_text(done.repriced_calls, done.cost_change, books.billing) if done.changed else UNCHANGED)


def _print(rates: list[RatePeriod], output_format: str, billing: Billing) -> None:
    if output_format != "table":
        types = {"currency": pa.string(), "rate": MONEY, "valid_from": TIME, "valid_until": TIME}
        schema = pa.schema(types | dict.fromkeys(("actor", "reason"), pa.string()))
        print_rows(pa.Table.from_pylist(list(map(asdict, rates)), schema), output_format, billing.zone)
        return
    if not rates:
        say("There is no exchange rate. See `fleetmeter fx --help`.")
    for period in rates:
        since = f" from {time_text(period.valid_from, billing)}" * (period.valid_from > EARLIEST_TIME)
        until = f" until {time_text(period.valid_until, billing)}" if period.valid_until else ""
        say(f"1 {period.currency} = {period.rate:f} {billing.currency}{since}{until}")
