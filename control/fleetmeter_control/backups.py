"""Backups. They name places on the caller's own machine, so no route serves them."""

from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.admission import Key
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.imports import Import
from fleetmeter_core.events.registry import CONTROL_TYPES
from fleetmeter_core.policy import policy_of
from fleetmeter_core.settings import LedgerSettings, Settings
from fleetmeter_core.text import counted
from fleetmeter_streams.erase import delete_replaced_files
from fleetmeter_streams.forget import forgotten_in
from fleetmeter_streams.verify import gaps_ahead
from fleetmeter_transport.spool import spool_partitions
from fleetmeter_warehouse.ledger import Ledger, NoLedger, Snapshot
from fleetmeter_warehouse.ledger.billing import check_billing
from fleetmeter_warehouse.ledger.log import LOG_FOLDER, DamagedLedger, list_log
from fleetmeter_warehouse.ledger.mirror import mirror
from fleetmeter_warehouse.ledger.storage import LocalStorage, S3Storage, Storage, open_storage
from fleetmeter_warehouse.ledger.witness import LASTING_TYPES, Sighting, Witness
lazy from fleetmeter_streams.kafka.losses import losses_ahead

# Beside a backup's ledger. Without it, a ledger in that place is somebody's books, and is never written over.
_MARKER = "fleetmeter-backup"


def back_up(ledger: Ledger, settings: Settings, place: str) -> Snapshot:
    """Bring the backup in `place` up to the ledger's newest snapshot, and return that."""
    there = _settings_at(settings, place)
    storage, around = open_storage(there), S3Storage(place) if there.ledger.url else LocalStorage(there.data_dir)
    if f"{storage.url}/".startswith(f"{ledger.storage.url}/"):
        raise FleetmeterError(f"{place} is where the ledger itself is. Give another place.")
    snapshot = ledger.snapshot()
    with storage.naming_failures():
        if list_log(storage).entries and not around.exists(_MARKER):
            raise FleetmeterError(f"{place} holds a ledger that is not a backup. Give another place.")
    around.write(_MARKER, b"")
    backup = Ledger(there)
    held = backup.snapshot()
    # A scheduled backup of a ledger that was lost and begun again would otherwise wipe out the last good one.
    if held.all_files() and Sighting.of(held).books != Sighting.of(snapshot).books:
        raise FleetmeterError(f"{place} is a backup of another ledger. Give another place, or delete it first.")
    mirror(snapshot, backup, restoring=False)
    backup.remove_old_files()
    if forgotten := forgotten_in(snapshot):
        delete_replaced_files(backup, forgotten)
    return snapshot


@dataclass
class Restore:
    """A restore that has been looked into, and has changed nothing yet."""

    settings: Settings
    backup: Ledger
    # What the ledger holds now, unless it is gone or damaged.
    present: Snapshot | None

    @classmethod
    def of(cls, settings: Settings, place: str) -> Restore:
        try:
            backup = Ledger(_settings_at(settings, place), create=False)
        except NoLedger:
            raise NoLedger(f"There is no backup in {place}.") from None
        if backup.storage.url == open_storage(settings).url:
            raise FleetmeterError(f"{place} is where the ledger itself is. Give a backup.")
        if not backup.snapshot().all_files():
            raise FleetmeterError(f"The backup in {place} is empty, or was not finished.")
        check_billing(settings.billing, backup.snapshot().billing)
        try:
            ledger = Ledger(settings, create=False)
            ledger.witness.note(present := ledger.snapshot())
        except NoLedger, DamagedLedger:
            return cls(settings, backup, None)
        return cls(settings, backup, present)

    def losses(self) -> list[str]:
        """What came after the backup, and is no longer in the spool or in Kafka."""
        if self.settings.kafka.servers:
            return losses_ahead(self.backup, self.settings.kafka)
        losses = list(gaps_ahead(self.backup, spool_partitions(self.settings.spool_dir)))
        seen = Witness(self.settings.data_dir).last_sighting()
        if seen and (imports := seen.imports - len(self.backup.snapshot().controls(Import))) > 0:
            losses.append(f"The backup lacks {counted(imports, 'import')}.")
        return losses

    def doubtful_keys(self) -> list[str]:
        """The backup's valid keys, if nothing is left to tell which of them were revoked after it."""
        snapshot = self.backup.snapshot()
        seen, held = Witness(self.settings.data_dir).last_sighting(), Sighting.of(snapshot)
        if seen and seen.books == held.books and seen.last_set_at >= held.last_set_at:
            return []
        if self.settings.kafka.servers and not self.losses():
            return []
        valid = policy_of(snapshot).holders_by_digest
        return [key.id for key in snapshot.controls(Key) if key.digest in valid]

    def run(self) -> None:
        if self.present is None:
            _set_log_aside(open_storage(self.settings))
        ledger = Ledger(self.settings)
        mirror(self.backup.snapshot(), ledger, restoring=True)
        ledger.witness.note(ledger.snapshot())

    def undone_changes(self, restored: Snapshot) -> list[ControlEvent]:
        """Those that the ledger had before, and has no longer."""
        if self.present is None:
            return []
        undone: list[ControlEvent] = []
        for control_type in (each for each in CONTROL_TYPES.values() if each not in LASTING_TYPES):
            kept = {event.id for event in restored.controls(control_type)}
            undone += (e for e in self.present.controls(control_type) if e.id not in kept and e.actor != "settings")
        return sorted(undone, key=lambda event: event.order)


def _settings_at(settings: Settings, place: str) -> Settings:
    """A backup is laid out like a data folder, so that any command can read it."""
    if place.startswith("s3://"):
        return msgspec.structs.replace(settings, ledger=LedgerSettings(url=f"{place.rstrip('/')}/ledger"))
    if "://" in place:
        raise FleetmeterError(f"{place} is neither a folder nor s3://BUCKET/PREFIX.")
    return msgspec.structs.replace(settings, data=place, ledger=LedgerSettings())


def _set_log_aside(storage: Storage) -> None:
    """A damaged log is kept, in case it knows what the backup does not."""
    aside = f"_damaged_log_{datetime.now(UTC):%Y%m%dT%H%M%S}"
    with storage.naming_failures():
        for path in sorted(storage.times_in(LOG_FOLDER)):
            storage.write(path.replace(LOG_FOLDER, aside), storage.read(path))
            storage.delete(path)
