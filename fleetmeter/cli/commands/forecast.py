lazy from decimal import Decimal

import click

from fleetmeter.cli.books import Books, with_books
from fleetmeter.cli.output import format_option, print_rows, say
lazy from fleetmeter_warehouse.outlook import RANGE_DAYS_MIN
lazy from fleetmeter_warehouse.reports.forecast import forecast


@click.command("forecast")
@click.option("--tenant", help="Only this tenant.")
@click.option("--by", default="tenant", show_default=True, help="Any of tenant, provider and model, with commas.")
@click.option("--on", metavar="DATE", help="The forecast as it would have been when that day began.")
@format_option
@with_books
def command(books: Books, tenant: str | None, by: str, on: str | None, output_format: str) -> None:
    """Say what this month's calls will be due at by its end, with a range. Adjustments are not in it.

    It follows the weekdays and the growth of this month and the last.

    \b
    fleetmeter forecast
    fleetmeter forecast --tenant acme --by model
    """
    answer, billing = books.report("/v1/forecast", forecast, tenant, by, on), books.billing
    if output_format != "table":
        print_rows(answer.rows, output_format, billing.zone)
        return
    month, total = answer.extras["month"], answer.extras["total"]
    if not len(answer.rows):
        say(f"Nothing is due{f' of {tenant}' * bool(tenant)} for {month} or the month before.")
        return
    print_rows(answer.rows, output_format, billing.zone)
    text = {name: f"{Decimal(amount):,f}" for name, amount in total.items() if amount is not None}
    say("", f"{month} is at {text['so_far']} {billing.currency}, and heading for {text['forecast']}.")
    if "low" in text:
        say(f"If it goes on as it has, it ends between {text['low']} and {text['high']} in 9 months of 10.")
    else:
        say(f"A range needs {RANGE_DAYS_MIN} whole days of calls.")
