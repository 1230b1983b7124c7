"""Opening the ledger to read it."""

import contextlib
import time

from fleetmeter_core.settings import Settings
from fleetmeter_producers.spool import lanes
from fleetmeter_warehouse.catalog import Catalog
from fleetmeter_warehouse.ledger import Ledger, Snapshot

# A worker that runs has read an event, and committed, well within this.
_WORKER_PATIENCE_S = 3


def open_ledger(settings: Settings) -> Ledger:
    ledger = Ledger(settings)
    refresh_catalog(ledger)
    return ledger


def refresh_catalog(ledger: Ledger) -> None:
    """fleetmeter.duckdb names files by their whole paths. A folder that cannot be written can still be read."""
    with contextlib.suppress(OSError):
        Catalog(ledger).publish()


def unread_events_note(settings: Settings, snapshot: Snapshot) -> str | None:
    """What to tell a reader if the spool holds events that nothing seems to be reading."""
    unread = {
        lane: size
        for lane in lanes(settings.spool_dir)
        if (size := lane.bytes_after(snapshot.position(lane.name) or 0))
    }
    if not unread or time.time() - snapshot.committed_at.timestamp() < _WORKER_PATIENCE_S:
        return None
    return (
        f"{sum(unread.values()):,} bytes of events wait in {settings.spool_dir}, and are not counted yet. "
        "`fleetmeter up` stores them."
    )
