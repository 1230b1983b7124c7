"""A budget or a data rule under a slightly wrong name would leave the real tenant unbound without a word."""

import click

from fleetmeter.reporting import harmless
from fleetmeter_producers.importing.source import spelling
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.ranges import parse_range
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.reports.usage import usage


def warn_of_near_miss(tenant: str, ledger: Ledger) -> None:
    with Reader(Database(ledger)) as reader:
        rows, _ = usage(reader, Selection(parse_range(None, None, "UTC"), Filters.of({})), ["tenant"])
    similar = [name for name in rows["tenant"].to_pylist() if spelling(name) == spelling(tenant)]
    if similar and tenant not in similar:
        warning = f"Names must match exactly: no call is of tenant {tenant}, but some are of {similar[0]}."
        click.echo(harmless(warning), err=True)
