"""Mends the log after a power cut, which may leave half of its newest files.

Such a commit was never acknowledged, so its records are still in the spool or in Kafka, and are read again.
"""

import logging
from collections.abc import Callable

import msgspec

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.ledger.log import (
    CHECKPOINT_SUFFIX,
    LAST_CHECKPOINT,
    DamagedLedger,
    list_log,
    log_entry,
    read_checkpoint,
    read_entry,
)
from fleetmeter_warehouse.ledger.storage import Storage

log = logging.getLogger(__name__)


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


def _next_torn(storage: Storage) -> str | None:
    """A file to remove. The others are judged anew without it."""
    entries, checkpoints = list_log(storage)
    if not entries:
        return None
    if checkpoints and not _is_whole(read_checkpoint, storage, checkpoints[-1]):
        path = log_entry(checkpoints[-1], CHECKPOINT_SUFFIX)
        if entries[0] > 0 and len(checkpoints) == 1:
            raise DamagedLedger.at(storage, path)
        return path
    if not _is_whole(read_entry, storage, entries[-1]):
        path = log_entry(entries[-1])
        # The checkpoint of a version is written after its entry, and the entries before it then take its place.
        if entries[-1] not in checkpoints:
            return path
        if entries[0] > 0 and len(checkpoints) == 1:
            raise DamagedLedger.at(storage, path)
        return log_entry(entries[-1], CHECKPOINT_SUFFIX)
    try:
        noted = msgspec.json.decode(storage.read(LAST_CHECKPOINT), type=_CheckpointNote).version
    except FileNotFoundError:
        return None
    except ValueError:
        return LAST_CHECKPOINT
    return None if storage.exists(log_entry(noted, CHECKPOINT_SUFFIX)) else LAST_CHECKPOINT


def _is_whole(read: Callable[[Storage, int], object], storage: Storage, version: int) -> bool:
    try:
        read(storage, version)
    except DamagedLedger:
        return False
    return True
