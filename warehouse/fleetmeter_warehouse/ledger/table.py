import json
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.transaction import AddAction, CommitProperties, PostCommitHookProperties, RemoveAction, Transaction

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.admission import KeyRevocation
from fleetmeter_core.settings import Settings
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger.billing import first_billing
from fleetmeter_warehouse.ledger.files import DataFile, FileStore
from fleetmeter_warehouse.ledger.log import LINES_KEY, LOG_FOLDER, LOG_KEPT_MINUTES, finish_commit, log_entry
from fleetmeter_warehouse.ledger.snapshot import Snapshot, checksum_name
from fleetmeter_warehouse.ledger.storage import open_storage
from fleetmeter_warehouse.ledger.torn import mend_log, name_damage
from fleetmeter_warehouse.ledger.witness import Witness

FORMAT_VERSION = 2
REPLACED_FILES_KEPT_HOURS = 24

FORMAT_PROPERTY = "fleetmeter.format"
_PARTITIONS = ["kind", "day"]
_CHECKPOINT_INTERVAL = 50
_PROPERTIES = {
    FORMAT_PROPERTY: str(FORMAT_VERSION),
    "delta.checkpointInterval": str(_CHECKPOINT_INTERVAL),
    "delta.dataSkippingStatsColumns": "ended_at",
    "delta.deletedFileRetentionDuration": f"interval {REPLACED_FILES_KEPT_HOURS} hours",
    "delta.logRetentionDuration": f"interval {LOG_KEPT_MINUTES} minutes",
}
# `finish_commit` shortens the log, in an order that readers can rely on.
_KEEP_LOG = PostCommitHookProperties(cleanup_expired_logs=False)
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
            try:
                delta = self._open()
            except TableNotFoundError:
                if not create:
                    raise NoLedger(f"There is no ledger in {self.storage.url}.") from None
                self._create()
                delta = self._open()
            self._first_billing = first_billing(settings)
            self._newest = self._snapshot_of(delta, None)

    def snapshot(self) -> Snapshot:
        """The newest snapshot: the same object as before if nothing was committed since."""
        with self._lock, self.storage.naming_failures():
            version = self._newest.version
            # Old log entries are removed oldest first, so while this one is there a later one cannot be missing.
            if self.storage.exists(log_entry(version + 1)) or not self.storage.exists(log_entry(version)):
                self._newest = self._snapshot_of(self._open(), self._newest)
            return self._newest

    def commit(self, base: Snapshot, change: Change) -> None:
        """Make `change` the very next commit after `base`, or raise Conflict.

        Delta would let appends pass each other. Forbidding that makes all that a writer checked in `base` still true
        when it commits: no other writer has stored the same call, changed a price or read the same records.
        """
        if self.snapshot() is not base:
            raise Conflict
        # A replaced file is deleted a day after this, so a slow clock would have it go at once, from under its readers.
        now_ms = int(max(time.time(), fleet_clock.seconds()) * 1000)
        actions: list[AddAction | RemoveAction] = [_add_action(file, change.changes_rows) for file in change.added]
        actions += [
            RemoveAction(file.path, change.changes_rows, now_ms, file.size, _partition(file)) for file in change.removed
        ]
        positions = change.positions | {checksum_name(log): checksum for log, checksum in change.checksums.items()}
        properties = CommitProperties(
            max_commit_retries=0,
            app_transactions=[Transaction(log, position) for log, position in positions.items()],
            custom_metadata={LINES_KEY: str(1 + len(actions) + len(positions))},
        )
        with self.storage.naming_failures():
            # Its writer may not have got to that yet, and only the log's last entry can be done without.
            self.storage.make_durable(log_entry(base.version))
            try:
                base.delta.create_write_transaction(
                    actions,
                    "append",
                    base.delta.schema(),
                    _PARTITIONS,
                    commit_properties=properties,
                    post_commithook_properties=_KEEP_LOG,
                )
            except CommitFailedError as error:
                if (newest := self.snapshot()) is base:
                    raise
                # If S3's answer to a commit is lost, Delta sends it again, and takes its own for another writer's.
                if not any(map(newest.holds, change.added)):
                    raise Conflict from error
            finish_commit(self.storage, base.version + 1)
        base.note_next_commit(positions)

    def alter(self, base: Snapshot, change: Callable[..., object]) -> None:
        """Let `change` make the very next commit through Delta's own API, or raise Conflict.

        It gets a table, and the options to pass on to the method that commits.
        """
        with self.storage.naming_failures():
            # Delta moves a table on to what it commits, and a snapshot's must stay as it is.
            delta = self._open()
            if delta.version() != base.version:
                raise Conflict
            try:
                change(
                    delta,
                    commit_properties=CommitProperties(max_commit_retries=0),
                    post_commithook_properties=_KEEP_LOG,
                )
            except CommitFailedError as error:
                if self.snapshot() is base:
                    raise
                raise Conflict from error
            finish_commit(self.storage, base.version + 1)

    def remove_old_files(self) -> int:
        """Delete files that were replaced a day ago, or written that long ago and never committed."""
        with self.storage.naming_failures():
            # Delta's own deletion would commit twice, and take whatever else is kept in the same folder or bucket.
            doomed = list(filter(_DATA_FILE.fullmatch, self._open().vacuum(dry_run=True, full=True)))
            for path in doomed:
                self.storage.delete(path)
        return len(doomed)

    def _snapshot_of(self, delta: DeltaTable, previous: Snapshot | None) -> Snapshot:
        snapshot = Snapshot(delta, self.store, self._first_billing, previous)
        goes_on = previous and previous.table_id == snapshot.table_id and previous.version < snapshot.version
        if not (previous and goes_on) or previous.unstored_revocations:
            missing = self.witness.missing_from(snapshot)
            snapshot.unstored_revocations = [event for event in missing if isinstance(event, KeyRevocation)]
        return snapshot

    def _open(self) -> DeltaTable:
        try:
            delta = DeltaTable(self.storage.delta_uri, storage_options=self.storage.delta_options)
        except DeltaError, OSError:
            name_damage(self.storage)
            raise
        # Checked each time, since a newer Fleetmeter may migrate the ledger while this one runs.
        stored = delta.metadata().configuration.get(FORMAT_PROPERTY)
        if stored not in [str(version) for version in range(1, FORMAT_VERSION + 1)]:
            raise FleetmeterError(
                f"The ledger in {self.storage.url} has format {stored}, and this Fleetmeter reads formats up to "
                f"{FORMAT_VERSION}. Upgrade Fleetmeter to open it."
            )
        return delta

    def _create(self) -> None:
        self.storage.make_room_for(LOG_FOLDER)
        try:
            DeltaTable.create(
                self.storage.delta_uri,
                table_schema(),
                partition_by=_PARTITIONS,
                configuration=_PROPERTIES,
                storage_options=self.storage.delta_options,
                commit_properties=CommitProperties(max_commit_retries=0),
                raise_if_key_not_exists=False,
            )
        except DeltaError:
            # The processes of a first `up` all try at once, and one wins.
            if not self.storage.exists(log_entry(0)):
                raise
        finish_commit(self.storage, 0)


def table_schema() -> pa.Schema:
    partitions = pa.schema([("kind", pa.string()), ("day", pa.date32())])
    return pa.unify_schemas([partitions, *(kind.schema for kind in all_kinds().values())])


def _partition(file: DataFile) -> dict[str, str | None]:
    return {"kind": file.kind, "day": file.day.isoformat()}


def _add_action(file: DataFile, changes_rows: bool) -> AddAction:
    statistics: dict[str, object] = {"numRecords": file.rows}
    if "ended_at" in all_kinds()[file.kind].schema.names:
        statistics["minValues"] = {"ended_at": from_microseconds(file.first_us).isoformat()}
        statistics["maxValues"] = {"ended_at": from_microseconds(file.last_us).isoformat()}
    return AddAction(file.path, file.size, _partition(file), file.written_at_ms, changes_rows, json.dumps(statistics))
