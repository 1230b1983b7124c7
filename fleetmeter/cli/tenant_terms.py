"""The options of `fleetmeter tenant` that finance uses, and what it says about them."""

from collections.abc import Iterator
lazy from datetime import datetime
lazy from decimal import Decimal

import click

from fleetmeter.cli.books import Books
from fleetmeter.cli.options import Command
lazy from fleetmeter_control.operations.terms import TenantTerms, get_terms, set_cost_center, set_markup
lazy from fleetmeter_core.times import EPOCH


def terms_options(function: Command) -> Command:
    """The command gets `markup`, `cost_center` and `start`."""
    options = (
        click.option(
            "--markup", metavar="PERCENT", help="Added to what its calls are due at. Negative for a discount."
        ),
        click.option("--cost-center", metavar="NAME", help="What it rolls up to, or none."),
        click.option("--from", "start", metavar="WHEN", help="When the markup or the cost centre begins."),
    )
    for option in reversed(options):
        function = option(function)
    return function


def change_terms(
    books: Books, tenant: str, markup: Decimal | None, cost_center: str | None, start: str | None
) -> tuple[list[str], bool]:
    """Make the changes that were asked for, and return the tenant's terms as text, and whether anything changed."""
    done = []
    if markup is not None:
        done.append(books.perform(set_markup, tenant=tenant, percent=markup, from_=start))
    if cost_center is not None:
        name = None if cost_center in ("", "none") else cost_center
        done.append(books.perform(set_cost_center, tenant=tenant, cost_center=name, from_=start))
    if start and not done:
        raise click.UsageError("--from goes with --markup or --cost-center.")
    lines = list(_lines(books, done[-1].terms if done else books.perform(get_terms, tenant=tenant)))
    if corrected := sorted({month for one in done for month in one.corrects}):
        lines.append(f"What this changes in {', '.join(corrected)} is a correction in the next open month.")
    return lines, any(one.changed for one in done)


def _lines(books: Books, terms: TenantTerms) -> Iterator[str]:
    def since(time: datetime) -> str:
        local = f"{time.astimezone(books.billing.zone):%Y-%m-%dT%H:%M:%S}".removesuffix("T00:00:00")
        return "the start" if time == EPOCH else local

    for record in terms.cost_centers:
        yield f"Cost centre from {since(record.valid_from)}: {record.cost_center or 'none'}"
    for markup in terms.markups:
        kind = "Discount" if markup.percent < 0 else "Markup"
        yield f"{kind} from {since(markup.valid_from)}: {abs(markup.percent):f}%"
