import click

from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say
lazy from fleetmeter.ledgers import open_ledger
lazy from fleetmeter_control.backups import back_up
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_core.text import counted
lazy from fleetmeter_warehouse.summed import call_count


@click.command("backup")
@click.argument("place")
@with_settings
def command(settings: Settings, place: str) -> None:
    """Copy the ledger to a folder or to S3, while traffic flows.

    A backup that is already in PLACE is brought up to date, which copies only the new files.

    \b
    fleetmeter backup /mnt/backups/fleetmeter
    fleetmeter backup s3://backups/fleetmeter
    """

    snapshot = back_up(open_ledger(settings), settings, place)
    calls = counted(call_count(snapshot), "call")
    say(f"{place} has the books as of {snapshot.committed_at:%Y-%m-%d %H:%M:%S} UTC: {calls}.")
