import click

from fleetmeter.cli.options import with_settings
lazy from fleetmeter.ledgers import open_ledger
lazy from fleetmeter.runtime.worker import work_embedded, work_on_kafka
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_warehouse.ledger.home import claim_home


@click.command("worker")
@click.option("--drain", is_flag=True, help="Store what is waiting now, then exit.")
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Note in `rejects` that Kafka lost records before they were read, drain what is left, then exit.",
)
@click.option("--take-over", is_flag=True, help="Make a ledger that was moved the original, drain, then exit.")
@with_settings
def command(settings: Settings, drain: bool, accept_loss: bool, take_over: bool) -> None:
    """Check, deduplicate and price events, and store them in the ledger.

    It reads Kafka if there is one, and otherwise the spool in the data folder. Workers on one Kafka and one ledger
    share the topic's partitions.

    \b
    fleetmeter worker --kafka kafka.internal:9092
    """

    if settings.kafka.servers:
        if take_over:
            claim_home(open_ledger(settings), even_if_taken=True)
        work_on_kafka(settings, drain=drain or accept_loss or take_over, accept_loss=accept_loss)
    elif accept_loss:
        raise click.UsageError("--accept-loss is for records that Kafka lost, so it needs --kafka.")
    elif take_over:
        raise click.UsageError("--take-over is for a ledger that reads a topic, so it needs --kafka.")
    else:
        work_embedded(settings, drain=drain)
