"""Opening the ledger to read it."""

import contextlib
import logging
import time

import duckdb

from fleetmeter_core.events.finance import Billing
from fleetmeter_core.settings import Settings
from fleetmeter_transport.spool import spool_bytes, spool_partitions
from fleetmeter_warehouse import catalog
from fleetmeter_warehouse.catalog_file import Catalog
from fleetmeter_warehouse.ledger import Ledger, NoLedger
from fleetmeter_warehouse.ledger.billing import first_billing
from fleetmeter_warehouse.reports.reader import spill_to_temporary_folder

# While events wait, a worker that runs commits more often than this.
_WORKER_PATIENCE_S = 3

log = logging.getLogger(__name__)


def open_ledger(settings: Settings) -> Ledger:
    """The ledger that is there. A mistyped folder is an error, never a new and empty ledger."""
    try:
        ledger = Ledger(settings, create=False)
    except NoLedger as error:
        if spool_bytes(settings.spool_dir):
            advice = f"Events wait in {settings.spool_dir}, and `fleetmeter worker --drain` stores them."
        else:
            place = "`url` under [ledger]" if settings.ledger.url else "--data"
            advice = f"Check {place}, or begin one with `fleetmeter up` or `fleetmeter import`."
        raise NoLedger(f"{error} {advice}") from None
    refresh_catalog(ledger)
    return ledger


def open_views(settings: Settings) -> duckdb.DuckDBPyConnection:
    ledger = open_ledger(settings)
    warn_of_unread_events(settings, ledger)
    connection = catalog.connect(ledger.snapshot())
    spill_to_temporary_folder(connection)
    return connection


def refresh_catalog(ledger: Ledger) -> None:
    """fleetmeter.duckdb names files by their whole paths. A folder that cannot be written can still be read."""
    with contextlib.suppress(OSError):
        Catalog(ledger).publish()


def warn_of_unread_events(settings: Settings, ledger: Ledger) -> None:
    """Unless a worker is evidently at them. Reading them here could take them from a Kafka that they are meant for."""
    snapshot = ledger.snapshot()
    positions = {
        partition: partition.resume_at(snapshot.position(partition.name) or 0, snapshot.checksum(partition.name))
        for partition in spool_partitions(settings.spool_dir)
    }
    unread_bytes = sum(partition.bytes_after(position) for partition, position in positions.items())
    just_read = any(positions.values()) and time.time() - snapshot.committed_at.timestamp() < _WORKER_PATIENCE_S
    if unread_bytes and not just_read:
        log.warning(
            "Not counted yet: %s bytes of events in %s. "
            "If no worker is running, `fleetmeter worker --drain` stores them.",
            f"{unread_bytes:,}",
            settings.spool_dir,
        )


def billing_of(settings: Settings) -> Billing:
    """The ledger's currency and zone or, if there is no ledger yet, those that it will start with."""
    try:
        return Ledger(settings, create=False).snapshot().billing
    except NoLedger:
        return first_billing(settings)
