"""The files of Delta's log: one entry for each commit, and now and then a checkpoint that sums up all before it."""

import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from fleetmeter_core.clock import fleet_clock
from fleetmeter_warehouse.ledger.storage import Storage

LOG_FOLDER = "_delta_log"
# Readers hold lists of files, not log entries, so the log need not reach back far.
LOG_KEPT_MINUTES = 30
CHECKPOINT_SUFFIX = ".checkpoint.parquet"
LAST_CHECKPOINT = f"{LOG_FOLDER}/_last_checkpoint"
# In an entry's first line: how many lines it has.
LINES_KEY = "fleetmeter.lines"

_LOG_FILE = re.compile(rf"{LOG_FOLDER}/(\d{{20}})(\.json|{CHECKPOINT_SUFFIX})")


class LogListing(NamedTuple):
    """Versions, in order."""

    entries: list[int]
    checkpoints: list[int]


def log_entry(version: int, suffix: str = ".json") -> str:
    return f"{LOG_FOLDER}/{version:020d}{suffix}"


def list_log(storage: Storage) -> LogListing:
    listing = LogListing([], [])
    for found in filter(None, map(_LOG_FILE.fullmatch, sorted(storage.times_in(LOG_FOLDER)))):
        (listing.entries if found[2] == ".json" else listing.checkpoints).append(int(found[1]))
    return listing


def logged_positions(storage: Storage, version: int) -> dict[str, int]:
    """All positions as of a version. Delta tells only those that it is asked for by name."""
    start = max((each for each in list_log(storage).checkpoints if each <= version), default=-1)
    actions = []
    if start >= 0:
        checkpoint = pq.ParquetFile(pa.BufferReader(storage.read(log_entry(start, CHECKPOINT_SUFFIX))))
        actions += checkpoint.read(["txn"]).to_pylist()
    for each in range(start + 1, version + 1):
        actions += msgspec.json.Decoder().decode_lines(storage.read(log_entry(each)))
    return {txn["appId"]: txn["version"] for action in actions if (txn := action.get("txn"))}


def finish_commit(storage: Storage, version: int) -> None:
    """Make a commit durable and, if Delta wrote a checkpoint with it, shorten the log."""
    storage.make_durable(log_entry(version))
    if storage.exists(checkpoint := log_entry(version, CHECKPOINT_SUFFIX)):
        storage.make_durable(checkpoint)
        storage.make_durable(LAST_CHECKPOINT)
        _remove_old_entries(storage)


def _remove_old_entries(storage: Storage) -> None:
    """Delete all that comes before the last old checkpoint, oldest first.

    Delta's own clean-up deletes in no order and, after a quiet spell, right up to the checkpoint that it has just
    written. That one is not on disk yet, and a snapshot taken a moment ago still reads the entries before it.
    """
    times = storage.times_in(LOG_FOLDER)
    old_at = min(datetime.now(UTC), fleet_clock.now()) - timedelta(minutes=LOG_KEPT_MINUTES)
    old_checkpoints = [path for path, time in times.items() if path.endswith(CHECKPOINT_SUFFIX) and time < old_at]
    first_kept = max(old_checkpoints, default="")
    for path in sorted(path for path in times if path < first_kept):
        storage.delete(path)
