import click

from fleetmeter.cli.changes import open_writer, reason_option
from fleetmeter.cli.options import with_settings
from fleetmeter.cli.output import say
lazy from fleetmeter.runtime.worker import work_embedded, work_on_kafka
lazy from fleetmeter_control.backups import Restore
lazy from fleetmeter_core.events.admission import KeyRevocation
lazy from fleetmeter_core.events.fields import type_name
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_core.text import counted
lazy from fleetmeter_warehouse.ledger.catch_up import note_caught_up
lazy from fleetmeter_warehouse.reports.gaps import lost_calls
lazy from fleetmeter_warehouse.summed import call_count


@click.command("restore")
@click.argument("place")
@click.option("--accept-loss", is_flag=True, help="Go on although later calls cannot be read again.")
@click.option(
    "--keys",
    type=click.Choice(["revoke", "keep"]),
    help="What to do with the backup's keys, if nothing can tell which were revoked since.",
)
@reason_option
@with_settings
def command(settings: Settings, place: str, accept_loss: bool, keys: str | None) -> None:
    """Put a backup in place of the ledger, and read what came after it from the spool or Kafka.

    Revoked keys stay revoked. Proxies, workers and the API may keep running. Calls under a budget wait meanwhile.

    \b
    fleetmeter restore /mnt/backups/fleetmeter
    """

    restore = Restore.of(settings, place)
    if (losses := restore.losses()) and not accept_loss:
        say(*losses, err=True)
        raise click.ClickException("Calls that came after the backup would be lost. To go on, add --accept-loss.")
    if (doubtful := restore.doubtful_keys()) and not keys:
        raise click.ClickException(
            f"The backup has {counted(len(doubtful), 'valid key')}, and nothing here tells which were revoked since. "
            "Add --keys revoke to revoke them all, or --keys keep."
        )
    restore.run()
    with open_writer(settings) as writer:
        if doubtful and keys == "revoke":
            writer.store_changes([KeyRevocation(key_id=key_id) for key_id in doubtful])
            say(f"Revoked {counted(len(doubtful), 'key')}. `fleetmeter key create` makes new ones.")
        if settings.kafka.servers:
            work_on_kafka(settings, drain=True, accept_loss=accept_loss)
        else:
            work_embedded(settings, drain=True)
        note_caught_up(writer.ledger)
    snapshot = writer.snapshot
    held, now = map(call_count, (restore.backup.snapshot(), snapshot))
    say(f"Restored {counted(held, 'call')} from {place}. With those that came after it, the ledger has {now:,}.")
    say(*map(str, lost_calls(snapshot)))
    if undone := restore.undone_changes(snapshot):
        say("These changes came after the backup, and are undone:")
    for event in undone:
        subject = " ".join(str(part) for part in event.subject if part is not None)
        say(f"  {event.when:%Y-%m-%d %H:%M} {type_name(type(event))} {subject}, by {event.actor}")
