"""The files of Delta's log: one entry for each commit, and now and then a checkpoint that sums up all before it."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, takewhile
from typing import NamedTuple

import msgspec

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger.actions import Action, decode_entry
from fleetmeter_warehouse.ledger.checkpoint import Checkpoint
from fleetmeter_warehouse.ledger.storage import LocalStorage, Storage

LOG_FOLDER = "_delta_log"
# Readers hold lists of files, not log entries, so the log need not reach back far.
LOG_KEPT_MINUTES = 30
REPLACED_FILES_KEPT = timedelta(hours=24)
CHECKPOINT_SUFFIX = ".checkpoint.parquet"
LAST_CHECKPOINT = f"{LOG_FOLDER}/_last_checkpoint"

_LOG_FILE = re.compile(rf"{LOG_FOLDER}/(\d{{20}})(\.json|{CHECKPOINT_SUFFIX})")
_REQUESTS_AT_ONCE = 16


class DamagedLedger(FleetmeterError):
    """Its log is beyond repair."""

    @classmethod
    def at(cls, storage: Storage, path: str) -> DamagedLedger:
        return cls(
            f"{storage.url}/{path} is damaged, and the ledger cannot do without it. `fleetmeter restore` mends this."
        )


class LogListing(NamedTuple):
    """Versions, in order."""

    entries: list[int]
    checkpoints: list[int]


class LogTail(NamedTuple):
    """All that it takes to know one version."""

    version: int
    checkpoint: Checkpoint
    # Those of the entries after the checkpoint.
    actions: list[Action]

    def summed_up(self, now: datetime) -> Checkpoint:
        since_ms = int((now - REPLACED_FILES_KEPT).timestamp() * 1000)
        return self.checkpoint.after(self.actions, replaced_since_ms=since_ms)


def log_entry(version: int, suffix: str = ".json") -> str:
    return f"{LOG_FOLDER}/{version:020d}{suffix}"


def list_log(storage: Storage) -> LogListing:
    listing = LogListing([], [])
    for found in filter(None, map(_LOG_FILE.fullmatch, sorted(storage.paths_in(LOG_FOLDER)))):
        (listing.entries if found[2] == ".json" else listing.checkpoints).append(int(found[1]))
    return listing


def read_entry(storage: Storage, version: int) -> list[Action]:
    """Raises FileNotFoundError if there is none."""
    return _decoded(storage, log_entry(version), decode_entry)


def read_checkpoint(storage: Storage, version: int) -> Checkpoint:
    return _decoded(storage, log_entry(version, CHECKPOINT_SUFFIX), Checkpoint.decode)


def read_tail(storage: Storage, version: int | None = None) -> LogTail:
    """Of the newest version, unless one is given. Where there is no log, that is -1."""
    entries, checkpoints = list_log(storage)
    version = max(entries, default=-1) if version is None else version
    start = max((each for each in checkpoints if each <= version), default=-1)
    checkpoint = read_checkpoint(storage, start) if start >= 0 else Checkpoint.empty()

    def needed_entry(storage: Storage, version: int) -> list[Action]:
        try:
            return read_entry(storage, version)
        except FileNotFoundError:
            raise DamagedLedger.at(storage, log_entry(version)) from None

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        each = map if isinstance(storage, LocalStorage) else threads.map
        actions = list(chain.from_iterable(each(partial(needed_entry, storage), range(start + 1, version + 1))))
    return LogTail(version, checkpoint, actions)


def write_checkpoint(storage: Storage, version: int) -> None:
    """Sum up the log, and then shorten it."""
    # By the store's own clock too, so that a writer's clock that runs fast drops nothing early.
    now = min(datetime.now(UTC), fleet_clock.now(), storage.modified_at(log_entry(version)) or datetime.now(UTC))
    checkpoint = read_tail(storage, version).summed_up(now)
    storage.write(log_entry(version, CHECKPOINT_SUFFIX), checkpoint.encode())
    storage.write(LAST_CHECKPOINT, msgspec.json.encode({"version": version, "size": len(checkpoint)}))
    _remove_old_entries(storage, now - timedelta(minutes=LOG_KEPT_MINUTES))


def _remove_old_entries(storage: Storage, old_at: datetime) -> None:
    """Delete all that comes before the last old checkpoint, oldest first.

    So while an entry is there, no later one is missing, and a torn checkpoint has an older one to fall back on.
    """
    paths = sorted(storage.paths_in(LOG_FOLDER))

    def is_old(path: str) -> bool:
        return (storage.modified_at(path) or old_at) < old_at

    first_kept = max(takewhile(is_old, (path for path in paths if path.endswith(CHECKPOINT_SUFFIX))), default="")
    for path in paths:
        # What is no part of the log is a writer's draft, which may be about to become an entry.
        if path < first_kept and (_LOG_FILE.fullmatch(path) or is_old(path)):
            storage.delete(path)


def _decoded[Content](storage: Storage, path: str, decode: Callable[[bytes], Content]) -> Content:
    try:
        return decode(storage.read(path))
    except ValueError:
        raise DamagedLedger.at(storage, path) from None
