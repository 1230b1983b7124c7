import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.transaction import AddAction, CommitProperties, RemoveAction, Transaction

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import DEFAULT_BILLING, Settings
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger.files import DataFile, FileStore
from fleetmeter_warehouse.ledger.snapshot import Snapshot, log_entry, mark_name
from fleetmeter_warehouse.ledger.storage import open_storage

FORMAT_VERSION = 1
REPLACED_FILES_KEPT_HOURS = 24

_FORMAT_PROPERTY = "fleetmeter.format"
_PARTITIONS = ["kind", "day"]
_CHECKPOINT_INTERVAL = 50
_PROPERTIES = {
    _FORMAT_PROPERTY: str(FORMAT_VERSION),
    "delta.checkpointInterval": str(_CHECKPOINT_INTERVAL),
    "delta.dataSkippingStatsColumns": "ended_at",
    "delta.deletedFileRetentionDuration": f"interval {REPLACED_FILES_KEPT_HOURS} hours",
    # Readers hold lists of files, not log entries, so the log need not reach back far.
    "delta.logRetentionDuration": "interval 30 minutes",
}


class Conflict(Exception):
    """Another writer committed first. Nothing of the change was committed."""


@dataclass
class Change:
    """What one commit does, all of it or none."""

    added: list[DataFile] = field(default_factory=list)
    removed: list[DataFile] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)
    marks: dict[str, int] = field(default_factory=dict)
    # False where the same rows only move between files, which Delta's streaming readers then skip.
    changes_rows: bool = True


class Ledger:
    """The table, which is created empty if there is none. Safe to share between threads."""

    def __init__(self, settings: Settings) -> None:
        self.data_dir = settings.data_dir
        self.storage = open_storage(settings)
        self.store = FileStore(self.storage)
        self._lock = threading.Lock()
        with self._naming_failures():
            self._newest = Snapshot(self._open_or_create(), self.store, settings.billing, None)
        stored_version = self._newest.delta.metadata().configuration.get(_FORMAT_PROPERTY)
        if stored_version != str(FORMAT_VERSION):
            raise FleetmeterError(
                f"The ledger in {self.storage.url} has format {stored_version}, and this Fleetmeter reads format "
                f"{FORMAT_VERSION}. Upgrade Fleetmeter to open it."
            )
        _remember_billing(settings)

    def snapshot(self) -> Snapshot:
        """The newest snapshot: the same object as before if nothing was committed since."""
        with self._lock, self._naming_failures():
            version = self._newest.version
            # Old log entries are removed oldest first, so while this one is there a later one cannot be missing.
            if self._exists(log_entry(version + 1)) or not self._exists(log_entry(version)):
                self._newest = Snapshot(self._open(), self.store, self._newest.billing, self._newest)
            return self._newest

    def commit(self, base: Snapshot, change: Change) -> None:
        """Make `change` the very next commit after `base`, or raise Conflict.

        Delta would let appends pass each other. Forbidding that makes all that a writer checked in `base` still true
        when it commits: no other writer has stored the same call, changed a price or read the same records.
        """
        if self.snapshot() is not base:
            raise Conflict
        now_ms = time.time_ns() // 10**6
        actions: list[AddAction | RemoveAction] = [_add_action(file, change.changes_rows) for file in change.added]
        actions += [
            RemoveAction(file.path, change.changes_rows, now_ms, file.size, _partition(file)) for file in change.removed
        ]
        positions = change.positions | {mark_name(log): mark for log, mark in change.marks.items()}
        properties = CommitProperties(
            max_commit_retries=0, app_transactions=[Transaction(log, position) for log, position in positions.items()]
        )
        with self._naming_failures():
            try:
                base.delta.create_write_transaction(
                    actions, "append", base.delta.schema(), _PARTITIONS, commit_properties=properties
                )
            except CommitFailedError as error:
                if not self._exists(log_entry(base.version + 1)):
                    raise
                raise Conflict from error
            self._make_log_durable(base.version + 1)

    def remove_old_files(self) -> int:
        """Delete files that were replaced a day ago, or written that long ago and never committed."""
        with self._naming_failures():
            doomed = self._open().vacuum(dry_run=True, full=True)
            # Delta's own deletion would commit twice, and upset every other writer.
            for path in doomed:
                with contextlib.suppress(FileNotFoundError):
                    self.storage.filesystem.delete_file(f"{self.storage.root}/{path}")
        return len(doomed)

    def _make_log_durable(self, version: int) -> None:
        self.storage.make_durable(log_entry(version))
        if self._exists(checkpoint := f"_delta_log/{version:020d}.checkpoint.parquet"):
            self.storage.make_durable(checkpoint)
            self.storage.make_durable("_delta_log/_last_checkpoint")

    def _exists(self, path: str) -> bool:
        return self.storage.modified_at(path) is not None

    def _open(self) -> DeltaTable:
        return DeltaTable(self.storage.delta_uri, storage_options=self.storage.delta_options)

    def _open_or_create(self) -> DeltaTable:
        self.storage.make_room_for("_delta_log")
        with contextlib.suppress(TableNotFoundError):
            return self._open()
        try:
            DeltaTable.create(
                self.storage.delta_uri,
                _union_schema(),
                partition_by=_PARTITIONS,
                configuration=_PROPERTIES,
                storage_options=self.storage.delta_options,
                commit_properties=CommitProperties(max_commit_retries=0),
                raise_if_key_not_exists=False,
            )
        except DeltaError:
            # The processes of a first `up` all try at once, and one wins.
            if not self._exists(log_entry(0)):
                raise
        self._make_log_durable(0)
        return self._open()

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (DeltaError, OSError) as error:
            cause = " ".join(str(error).split())
            raise FleetmeterError(f"Cannot use the ledger in {self.storage.url}: {cause}") from error


def _remember_billing(settings: Settings) -> None:
    note, billing = settings.billing_note, msgspec.json.encode(settings.billing)
    # A folder that cannot be written can still be read.
    with contextlib.suppress(OSError):
        if settings.billing is not DEFAULT_BILLING and not (note.exists() and note.read_bytes() == billing):
            note.parent.mkdir(parents=True, exist_ok=True)
            draft = note.with_suffix(f".{os.getpid()}")
            with draft.open("wb", buffering=0) as file:
                file.write(billing)
                os.fsync(file)
            draft.replace(note)


def _union_schema() -> pa.Schema:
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
