lazy from decimal import Decimal

import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter_warehouse.reports.explain import explain

_MEANINGS = {
    "volume": "more or fewer tokens",
    "mix": "other models, or other shares of input, cache and output",
    "rate": "prices, markups, or the GPU cost of a token",
    "adjustments": "credits, fees and overhead",
    "corrections": "changes to closed months",
}


@click.command("explain")
@click.option("--month", required=True, metavar="MONTH", help="Such as 2026-12.")
@click.option("--tenant", help="Only this tenant.")
@click.option("--by", default="tenant", show_default=True, help="Any of tenant, provider and model, with commas.")
@format_option
@with_books
def command(books: Books, month: str, tenant: str | None, by: str, output_format: str) -> None:
    """Split the change in amount due since the month before into volume, mix and rate. The largest change is first.

    \b
    fleetmeter explain --month 2026-12
    fleetmeter explain --month 2026-12 --tenant acme --by model
    """
    answer = books.report("/v1/explain", explain, month, tenant, by)
    if output_format == "table" and not len(answer.rows):
        say(f"Nothing is due{f' of {tenant}' * bool(tenant)} for {month} or the month before.")
        return
    print_rows(answer.rows, output_format, books.billing.zone)
    if output_format == "table":
        total = {name: Decimal(amount) for name, amount in answer.extras["total"].items()}
        due, before = total["amount_due"], total["month_before"]
        say("", f"{month} is at {due:,f} {answer.extras['currency']}, {due - before:+,f} on the month before.")
        say(*(f"{total[name]:+14,f}  {name}: {meaning}" for name, meaning in _MEANINGS.items() if total[name]))
        if not answer.extras["ended"]:
            say("The month is not over, so its volume is still short.")
