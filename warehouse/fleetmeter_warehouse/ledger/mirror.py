"""Makes one ledger hold what a snapshot of another does, in one commit. A backup and a restore are both that.

Since it is a commit like any other, both ledgers may be in use meanwhile, and stopping halfway changes neither.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.finance import Billing
from fleetmeter_warehouse.kinds import all_kinds, control
from fleetmeter_warehouse.ledger.catch_up import RESTORED_AT
from fleetmeter_warehouse.ledger.controls import control_rows
from fleetmeter_warehouse.ledger.files import DataFile
from fleetmeter_warehouse.ledger.home import HOME
from fleetmeter_warehouse.ledger.migrations import controls_with_billing
from fleetmeter_warehouse.ledger.snapshot import Snapshot
from fleetmeter_warehouse.ledger.storage import Storage
from fleetmeter_warehouse.ledger.table import Change, Conflict, Ledger

_COPIES_AT_ONCE = 4
# Summaries of format 1, which no later one reads.
_OBSOLETE_KIND = "gpu_share"


def mirror(source: Snapshot, target: Ledger, *, restoring: bool) -> None:
    """When `restoring`, the target's own files are not trusted, and it keeps its home and its lasting changes."""
    # Format 1 kept the currency and the zone outside the ledger, so its changes are stored anew with those.
    anew = [] if source.controls(Billing) else controls_with_billing(source)
    left_out = {_OBSOLETE_KIND, control.KIND.name} if anew else {_OBSOLETE_KIND}
    files = [file for file in source.all_files() if file.kind not in left_out]
    if unknown := {file.kind for file in files} - all_kinds().keys():
        raise FleetmeterError(f"A newer Fleetmeter wrote the ledger's {min(unknown)} files. Upgrade this one.")
    present = target.snapshot()
    wanted = [file for file in files if restoring or not (present.holds(file) and _is_there(target.storage, file))]
    with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
        list(threads.map(partial(_copy, source.store.storage, target.storage), wanted))
    while True:
        present = target.snapshot()
        events = list(anew)
        moved = dict.fromkeys(present.contents.positions, 0) | dict(source.contents.positions)
        moved[RESTORED_AT] = present.version + 1 if restoring else 0
        if restoring:
            target.witness.note(present)
            events += target.witness.missing_from(source)
            if present.position(HOME):
                del moved[HOME]
        added = target.store.write(control.KIND, control_rows(events, ())) if events else []
        added += (file for file in files if not present.holds(file))
        removed = [file for file in present.all_files() if file.kind in left_out or not source.holds(file)]
        with suppress(Conflict):
            target.commit(present, Change(added, removed, moved))
            return


def _is_there(storage: Storage, file: DataFile) -> bool:
    return bool(storage.filesystem.get_file_info(f"{storage.root}/{file.path}").size == file.size)


def _copy(source: Storage, target: Storage, file: DataFile) -> None:
    try:
        content = source.read(file.path)
        rows = len(pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False))
    except (OSError, pa.ArrowException) as error:
        raise FleetmeterError(f"Cannot read {source.url}/{file.path}: {error}") from error
    if (len(content), rows) != (file.size, file.rows):
        raise FleetmeterError(f"{source.url}/{file.path} is damaged: it is not the file that was committed.")
    target.write(file.path, content)
