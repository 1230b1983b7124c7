"""Takes forgotten users out of the files that were written before they were forgotten.

Each step can be repeated, and the ledger notes when all are done. So a worker finishes what a killed command began,
and does it again for a backup that is put back.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from fleetmeter_core.erasure import Forgotten
from fleetmeter_streams.day_rollups import drop_stale_rollups
from fleetmeter_streams.forget import (
    ERASED,
    calls_without,
    changes_without,
    forgotten_in,
    forgotten_rows,
    rejects_without,
)
from fleetmeter_streams.redact import Redaction
from fleetmeter_transport.spool import spool_partitions
from fleetmeter_warehouse.ledger import Change, Conflict, DataFile, Ledger, Snapshot

_WITHOUT: dict[str, Callable[[pa.Table, Forgotten], pa.Table]] = {
    "call": calls_without,
    "observation": calls_without,
    "gpu_split": calls_without,
    "control": changes_without,
    "reject": rejects_without,
}
# A busy day leaves 100,000 replaced files. Those that are older than this are deleted without a look.
_LOOKED_AT_WITHIN = timedelta(hours=1)
_FILES_AT_ONCE = 4


def erase_in_ledger(ledger: Ledger, publish: Callable[[], None]) -> None:
    """`publish` moves readers on to the new files, before the old ones are deleted."""
    forgotten = forgotten_in(ledger.snapshot())

    def without(snapshot: Snapshot, file: DataFile) -> pa.Table | None:
        is_calls = _WITHOUT[file.kind] is calls_without
        if is_calls and not forgotten_rows(snapshot.store.read(file, ["user"])[0], forgotten).any():
            return None
        rows = snapshot.store.read(file)
        return None if (cleared := _WITHOUT[file.kind](rows, forgotten)) is rows else cleared

    Redaction(without).commit(ledger, lambda snapshot: [file for file in snapshot.all_files() if file.kind in _WITHOUT])
    drop_stale_rollups(ledger)
    publish()
    delete_replaced_files(ledger, forgotten)
    while (snapshot := ledger.snapshot()).position(ERASED) != forgotten.checksum:
        with contextlib.suppress(Conflict):
            ledger.commit(snapshot, Change(positions={ERASED: forgotten.checksum}))


def delete_replaced_files(ledger: Ledger, forgotten: Forgotten) -> None:
    """Those that name a forgotten user, and all replaced day rollups, which would otherwise stay for a day."""
    storage, long_ago = ledger.storage, datetime.now(UTC) - _LOOKED_AT_WITHIN

    def delete_if_naming(kind: str, held: set[str], path: str, written_at: datetime) -> None:
        if path not in held and (
            written_at < long_ago or kind not in _WITHOUT or _is_naming(ledger, kind, path, forgotten)
        ):
            storage.delete(path)

    with storage.naming_failures(), ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        for kind in (*_WITHOUT, "day_rollup"):
            # In this order, a file that is committed meanwhile is never taken for a replaced one.
            times = storage.times_in(f"kind={kind}", recursive=True)
            held = {file.path for file in ledger.snapshot().files(kind)}
            list(threads.map(partial(delete_if_naming, kind, held), times, times.values()))


def _is_naming(ledger: Ledger, kind: str, path: str, forgotten: Forgotten) -> bool:
    try:
        with pq.ParquetFile(f"{ledger.storage.root}/{path}", filesystem=ledger.storage.filesystem) as file:
            if _WITHOUT[kind] is calls_without:
                return any(forgotten_rows(users, forgotten).any() for users in file.read(["user"]).columns)
            rows = file.read()
    except FileNotFoundError, pa.ArrowInvalid:
        # Another process has deleted it, or is still writing it.
        return False
    return _WITHOUT[kind](rows, forgotten) is not rows


def erase_in_spool(ledger: Ledger, spool: Path) -> None:
    """Also in the calls that have come since the last time. No record moves, so every position stays true."""
    if not (forgotten := forgotten_in(ledger.snapshot())) or not spool.is_dir():
        return
    note, began_at = spool / "erased", time.time()
    checksum, _, noted_at = note.read_text().partition(" ") if note.exists() else ("", "", "")
    # A file's time may lag behind the clock.
    since = min(float(noted_at), began_at) - 2 if checksum == str(forgotten.checksum) and noted_at else 0
    for partition in spool_partitions(spool):
        snapshot = ledger.snapshot()
        position, known_by = snapshot.position(partition.name) or 0, snapshot.checksum(partition.name)
        was_known = partition.checksum_before(position) == known_by
        partition.overwrite(forgotten.overwrites, changed_since=since)
        # The ledger knows a partition by its last bytes, and would otherwise read it all again.
        while was_known and (snapshot := ledger.snapshot()).position(partition.name) == position:
            if (now_known_by := partition.checksum_before(position)) == snapshot.checksum(partition.name):
                break
            with contextlib.suppress(Conflict):
                ledger.commit(snapshot, Change(checksums={partition.name: now_known_by}))
    note.write_text(f"{forgotten.checksum} {began_at}")
