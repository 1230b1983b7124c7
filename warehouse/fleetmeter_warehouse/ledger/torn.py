"""Mends the log after a power cut, which may leave half of its newest files.

Such a commit was never acknowledged, so its records are still in the spool or in Kafka, and are read again.
"""

import logging

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger.log import CHECKPOINT_SUFFIX, LAST_CHECKPOINT, LINES_KEY, list_log, log_entry
from fleetmeter_warehouse.ledger.storage import Storage

log = logging.getLogger(__name__)


class DamagedLedger(FleetmeterError):
    """Its log is beyond repair."""


class _CheckpointNote(msgspec.Struct):
    version: int


def mend_log(storage: Storage) -> None:
    try:
        is_torn = bool(_next_torn(storage))
    except FileNotFoundError:
        # Another process has just removed it, and may not be through yet.
        is_torn = True
    if is_torn:
        # Without the lock, a slow process could delete the sound entry that took a torn one's place.
        with storage.locked():
            while path := _next_torn(storage):
                try:
                    storage.delete(path)
                except OSError as error:
                    raise FleetmeterError(f"{storage.url}/{path} is torn, and cannot be removed: {error}") from error
                log.warning("Removed %s/%s, which was only half written.", storage.url, path)


def name_damage(storage: Storage) -> None:
    """Raise if an entry is damaged that later ones build on. Delta's own error names no file."""
    entries, checkpoints = list_log(storage)
    for version in entries:
        if version > max(checkpoints, default=-1) and not _is_whole_entry(storage.read(log_entry(version))):
            raise _beyond_repair(storage, log_entry(version))


def _next_torn(storage: Storage) -> str | None:
    """A file to remove. The others are judged anew without it."""
    entries, checkpoints = list_log(storage)
    if not entries:
        return None
    if checkpoints and not _is_whole_checkpoint(storage.read(path := log_entry(checkpoints[-1], CHECKPOINT_SUFFIX))):
        if entries[0] > 0 and len(checkpoints) == 1:
            raise _beyond_repair(storage, path)
        return path
    if not _is_whole_entry(storage.read(path := log_entry(entries[-1]))):
        # The checkpoint of a version is written after its entry, and the entries before it then take its place.
        if entries[-1] not in checkpoints:
            return path
        if entries[0] > 0 and len(checkpoints) == 1:
            raise _beyond_repair(storage, path)
        return log_entry(entries[-1], CHECKPOINT_SUFFIX)
    try:
        noted = msgspec.json.decode(storage.read(LAST_CHECKPOINT), type=_CheckpointNote).version
    except FileNotFoundError:
        return None
    except ValueError:
        return LAST_CHECKPOINT
    return None if storage.exists(log_entry(noted, CHECKPOINT_SUFFIX)) else LAST_CHECKPOINT


def _is_whole_entry(content: bytes) -> bool:
    try:
        actions = msgspec.json.Decoder(dict[str, dict[str, object]]).decode_lines(content)
    except ValueError:
        return False
    # An entry that is cut between two lines is valid, and Delta would take half of the commit.
    lines = actions[0].get("commitInfo", {}).get(LINES_KEY, 1) if actions else 1
    return len(actions) >= int(str(lines))


def _is_whole_checkpoint(content: bytes) -> bool:
    try:
        pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
    except OSError, pa.ArrowException:
        return False
    return True


def _beyond_repair(storage: Storage, path: str) -> DamagedLedger:
    return DamagedLedger(
        f"{storage.url}/{path} is damaged, and the ledger cannot do without it. `fleetmeter restore` mends this."
    )
