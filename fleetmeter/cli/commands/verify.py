from datetime import UTC, datetime, timedelta
from functools import partial
lazy from itertools import chain

import click

from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say
lazy from fleetmeter.ledgers import open_ledger
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_core.spool_counts import REPORT_INTERVAL_S
lazy from fleetmeter_core.text import counted
lazy from fleetmeter_streams.day_sums import wrong_day_sums
lazy from fleetmeter_streams.kafka.losses import losses_ahead
lazy from fleetmeter_streams.verify import differences, gaps_ahead
lazy from fleetmeter_transport.spool import spool_partitions
lazy from fleetmeter_warehouse.reports.gaps import silent_spools
lazy from fleetmeter_warehouse.reports.ranges import parse_time
lazy from fleetmeter_warehouse.summed import call_count


@click.command()
@with_settings
@click.option("--since", metavar="WHEN", help="Check only from a date, a time, or 168h ago.")
def command(settings: Settings, since: str | None) -> None:
    """Check the books, and exit with 1 if anything is wrong.

    Each event must be stored once, each aggregate must equal its calls, each cost must equal its price, and
    every call that a spool has counted must have arrived.
    """

    ledger = open_ledger(settings)
    start = None if since is None else parse_time("since", since, ledger.snapshot().billing.zone, datetime.now(UTC))
    if settings.kafka.servers:
        gaps = losses_ahead(ledger, settings.kafka)
    else:
        gaps = list(gaps_ahead(ledger, spool_partitions(settings.spool_dir)))
    snapshot = ledger.snapshot()
    found = 0
    memory, further = settings.data_dir / "verified", partial(wrong_day_sums, ledger, start)
    for difference in chain(gaps, differences(snapshot, start, memory=memory, further=further)):
        found += 1
        say(difference)
    # One report may be on its way.
    for silent in silent_spools(snapshot, datetime.now(UTC) - timedelta(seconds=2 * REPORT_INTERVAL_S)):
        if start is None or silent.since >= start:
            say(str(silent))
    if found:
        raise click.ClickException(f"The books are wrong in {counted(found, 'way')}.")
    calls = call_count(snapshot, start)
    click.echo(f"The books are right: {calls:,} calls, each stored once and priced, with their aggregates and no gap.")
