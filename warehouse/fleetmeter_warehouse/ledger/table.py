import re
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.admission import KeyRevocation
from fleetmeter_core.settings import Settings
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger.actions import (
    Action,
    DeltaProtocol,
    RemoveFile,
    TableMetadata,
    Transaction,
    add_action,
    encode_entry,
    schema_with,
)
from fleetmeter_warehouse.ledger.billing import first_billing
from fleetmeter_warehouse.ledger.checkpoint import SHORT_LIFE_MS
from fleetmeter_warehouse.ledger.contents import Contents
from fleetmeter_warehouse.ledger.files import DataFile, FileStore
from fleetmeter_warehouse.ledger.log import (
    LOG_KEPT_MINUTES,
    REPLACED_FILES_KEPT,
    DamagedLedger,
    log_entry,
    read_entry,
    read_tail,
    write_checkpoint,
)
from fleetmeter_warehouse.ledger.snapshot import Snapshot, checksum_name
from fleetmeter_warehouse.ledger.storage import open_storage
from fleetmeter_warehouse.ledger.torn import mend_log
from fleetmeter_warehouse.ledger.witness import Witness

FORMAT_VERSION = 2

FORMAT_PROPERTY = "fleetmeter.format"
_INTERVAL_PROPERTY = "delta.checkpointInterval"
_PROPERTIES = {
    FORMAT_PROPERTY: str(FORMAT_VERSION),
    _INTERVAL_PROPERTY: "50",
    "delta.dataSkippingStatsColumns": "ended_at",
    "delta.deletedFileRetentionDuration": f"interval {REPLACED_FILES_KEPT // timedelta(hours=1)} hours",
    "delta.logRetentionDuration": f"interval {LOG_KEPT_MINUTES} minutes",
}
# A checkpoint lists every file, so for each time this many, it is written after one interval more.
_FILES_PER_INTERVAL = 20_000
_INTERVALS_MAX = 20
# Its time is that of the last search for old files, by the store's own clock.
SWEPT_FILE = "_swept"
_DATA_FILE = re.compile(r"kind=\w+/day=[\d-]+/[^/]+\.parquet")


class NoLedger(FleetmeterError):
    """Nothing was ever stored in that place."""


class Conflict(Exception):
    """Another writer committed first. Nothing of the change was committed."""


@dataclass
class Change:
    """What one commit does, all of it or none."""

    added: list[DataFile] = field(default_factory=list)
    removed: list[DataFile] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    # False where the same rows only move between files, which Delta's streaming readers then skip.
    changes_rows: bool = True


class Ledger:
    """The table. Where there is none, it creates one or raises NoLedger. Safe to share between threads."""

    def __init__(self, settings: Settings, *, create: bool = True) -> None:
        self.data_dir = settings.data_dir
        self.storage = open_storage(settings)
        self.store = FileStore(self.storage)
        self.witness = Witness(self.data_dir)
        self._lock = threading.Lock()
        if create:
            self.storage.check_conditional_writes()
        with self.storage.naming_failures():
            mend_log(self.storage)
            self._first_billing = first_billing(settings)
            try:
                self._newest = self._load(None)
            except NoLedger:
                if not create:
                    raise
                self._create()
                self._newest = self._load(None)
        # The last entry that was written through this object.
        self.own_version = -1

    def snapshot(self) -> Snapshot:
        """The newest snapshot: the same object as before if nothing was committed since. It reads only new entries."""
        with self._lock, self.storage.naming_failures():
            known, actions = self._newest, []
            version, committed_at = known.version, known.committed_at
            with suppress(FileNotFoundError):
                while next_at := self.storage.modified_at(log_entry(version + 1)):
                    actions += read_entry(self.storage, version + 1)
                    version, committed_at = version + 1, next_at
            # Old entries are removed oldest first, so while this one is there a later one cannot be missing. If it has
            # another time, a different log has been put in this one's place.
            if self.storage.modified_at(log_entry(known.version)) != known.committed_at:
                self._newest = self._load(known)
            elif actions:
                self._newest = self._snapshot_of(version, committed_at, known.contents.after(actions), known)
            return self._newest

    def commit(self, base: Snapshot, change: Change) -> None:
        """Make `change` the very next commit after `base`, or raise Conflict.

        Delta would let appends pass each other. Forbidding that makes all that a writer checked in `base` still true
        when it commits: no other writer has stored the same call, changed a price or read the same records.
        """
        now_ms = _now_ms()
        positions = change.positions | {checksum_name(log): checksum for log, checksum in change.checksums.items()}
        actions = [add_action(file, change.changes_rows) for file in change.added]
        actions += (Action(remove=RemoveFile(file.path, now_ms, change.changes_rows)) for file in change.removed)
        actions += (Action(txn=Transaction(log, position)) for log, position in positions.items())
        self.append(base, actions)

    def append(self, base: Snapshot, actions: Sequence[Action]) -> None:
        """As `commit`, in Delta's own terms."""
        if self.snapshot() is not base:
            raise Conflict
        storage, version, entry = self.storage, base.version + 1, encode_entry(actions, _now_ms())
        with storage.naming_failures():
            if base.version != self.own_version:
                # Its writer may not have got to that yet, and only the log's last entry can be done without.
                storage.make_durable(log_entry(base.version))
            # If S3's answer is lost, the client sends the entry again, and is then told that there is one.
            if not (storage.create(log_entry(version), entry) or self._is_logged(version, entry)):
                raise Conflict
            # A writer that was frozen for long finds its number free again, since that part of the log is gone.
            if not storage.exists(log_entry(base.version)):
                raise Conflict
            self.own_version = version
            if (version + 1) % _checkpoint_interval(base) == 0:
                self._write_checkpoint(version)

    def remove_old_files(self) -> int:
        """Delete files that were replaced a day ago, or written that long ago and never committed."""
        storage = self.storage
        storage.write(SWEPT_FILE, b"")
        with storage.naming_failures():
            # By a clock that runs fast, a file that is about to be committed would look abandoned.
            now = storage.modified_at(SWEPT_FILE) or datetime.now(UTC)
            old_at = now - REPLACED_FILES_KEPT - timedelta(milliseconds=SHORT_LIFE_MS)
            # In this order, a file that is committed meanwhile is kept.
            old = {path for path, written_at in storage.times_in("", recursive=True).items() if written_at < old_at}
            if (tail := read_tail(storage)).version < 0:
                return 0
            kept = tail.summed_up(now)
            old.difference_update(kept.adds.field("path").to_pylist(), kept.removes.field("path").to_pylist())
            doomed = list(filter(_DATA_FILE.fullmatch, old))
            for path in doomed:
                storage.delete(path)
        return len(doomed)

    def _is_logged(self, version: int, entry: bytes) -> bool:
        with suppress(FileNotFoundError):
            return self.storage.read(log_entry(version)) == entry
        return False

    def _write_checkpoint(self, version: int) -> None:
        try:
            write_checkpoint(self.storage, version)
        except DamagedLedger:
            mend_log(self.storage)
            write_checkpoint(self.storage, version)

    def _load(self, previous: Snapshot | None) -> Snapshot:
        version, checkpoint, actions = read_tail(self.storage)
        if not (committed_at := version >= 0 and self.storage.modified_at(log_entry(version))):
            raise NoLedger(f"There is no ledger in {self.storage.url}.")
        contents = Contents().after([*checkpoint.others, *actions], checkpoint.files())
        return self._snapshot_of(version, committed_at, contents, previous)

    def _snapshot_of(
        self, version: int, committed_at: datetime, contents: Contents, previous: Snapshot | None
    ) -> Snapshot:
        # Checked each time, since a newer Fleetmeter may migrate the ledger while this one runs.
        stored = contents.metadata and contents.metadata.configuration.get(FORMAT_PROPERTY)
        if stored not in [str(known) for known in range(1, FORMAT_VERSION + 1)]:
            raise FleetmeterError(
                f"The ledger in {self.storage.url} has format {stored}, and this Fleetmeter reads formats up to "
                f"{FORMAT_VERSION}. Upgrade Fleetmeter to open it."
            )
        snapshot = Snapshot(version, committed_at, contents, self.store, self._first_billing, previous)
        goes_on = previous and previous.table_id == snapshot.table_id and previous.version < snapshot.version
        if not (previous and goes_on) or previous.unstored_revocations:
            missing = self.witness.missing_from(snapshot)
            snapshot.unstored_revocations = [event for event in missing if isinstance(event, KeyRevocation)]
        return snapshot

    def _create(self) -> None:
        schema, parquet = schema_with(None, table_schema()), {"provider": "parquet", "options": {}}
        assert schema
        metadata = TableMetadata(str(uuid.uuid4()), dict(parquet), schema, ["kind", "day"], _PROPERTIES, _now_ms())
        entry = encode_entry([Action(protocol=DeltaProtocol(1, 2)), Action(meta_data=metadata)], _now_ms())
        # The processes of a first `up` all try at once, and one wins.
        self.storage.create(log_entry(0), entry)


def table_schema() -> pa.Schema:
    partitions = pa.schema([("kind", pa.string()), ("day", pa.date32())])
    return pa.unify_schemas([partitions, *(kind.schema for kind in all_kinds().values())])


def _now_ms() -> int:
    # A replaced file is deleted a day after this, so a slow clock would have it go at once, from under its readers.
    return int(max(time.time(), fleet_clock.seconds()) * 1000)


def _checkpoint_interval(snapshot: Snapshot) -> int:
    files = sum(len(of_kind.by_name) for of_kind in snapshot.contents.kinds.values())
    return int(snapshot.metadata.configuration[_INTERVAL_PROPERTY]) * min(
        1 + files // _FILES_PER_INTERVAL, _INTERVALS_MAX
    )
