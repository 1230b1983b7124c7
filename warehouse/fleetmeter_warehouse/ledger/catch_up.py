"""A restore takes the ledger back, and then reads the later calls again. In between, it shows too little spend."""

from contextlib import suppress
from datetime import datetime, timedelta

from fleetmeter_warehouse.ledger.log import log_entry
from fleetmeter_warehouse.ledger.snapshot import Snapshot
from fleetmeter_warehouse.ledger.table import Change, Conflict, Ledger

# Kept as a position, so that it comes in the restore's own commit. It is that commit's version, and 0 afterwards.
RESTORED_AT = "#restored"
# If the restore is killed, the workers read the calls again, but none of them knows when all have done so.
CATCH_UP_MAX = timedelta(minutes=15)


def catching_up_until(snapshot: Snapshot) -> datetime | None:
    """If a restore has yet to finish, the time at which to stop waiting for it."""
    if not (version := snapshot.position(RESTORED_AT)):
        return None
    restored_at = snapshot.store.storage.modified_at(log_entry(version))
    return restored_at and restored_at + CATCH_UP_MAX


def note_caught_up(ledger: Ledger) -> None:
    while (snapshot := ledger.snapshot()).position(RESTORED_AT):
        with suppress(Conflict):
            ledger.commit(snapshot, Change(positions={RESTORED_AT: 0}))
