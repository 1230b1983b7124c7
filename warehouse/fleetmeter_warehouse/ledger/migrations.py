"""Brings a ledger up to what this Fleetmeter writes. Reading needs none of it.

Each step is one commit, and tells from the ledger itself whether it is still needed. So a migration that was killed
goes on at the next start, and several processes may run it at once.
"""

import io
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.events.registry import CONTROL_TYPES
from fleetmeter_core.times import MICROSECOND
from fleetmeter_warehouse.kinds import control
from fleetmeter_warehouse.ledger.actions import NO_DAY, Action, AddFile, schema_with
from fleetmeter_warehouse.ledger.billing import format_1_file
from fleetmeter_warehouse.ledger.controls import control_rows
from fleetmeter_warehouse.ledger.log import read_tail
from fleetmeter_warehouse.ledger.snapshot import Snapshot
from fleetmeter_warehouse.ledger.table import FORMAT_PROPERTY, Change, Conflict, Ledger, table_schema

_FENCE_PATH = f"kind=fence/day={NO_DAY}/format-2.parquet"

# It makes its commit and returns True, or returns False if there is nothing left for it to do.
MigrationStep = Callable[[Ledger, Snapshot], bool]


def migrate(ledger: Ledger) -> None:
    for step in (*STEPS, _store_lasting_changes):
        needed = True
        while needed:
            with suppress(Conflict):
                needed = step(ledger, ledger.snapshot())
    format_1_file(ledger.data_dir).unlink(missing_ok=True)


def _fence_off_format_1(ledger: Ledger, snapshot: Snapshot) -> bool:
    """Stop any worker of format 1 that still runs, since it would drop the new columns from files that it compacts.

    It checks the format only at its start, but cannot go on from a list of files in which one has no day.
    """
    if not _is_format_1(snapshot):
        return False
    if _FENCE_PATH in read_tail(ledger.storage).summed_up(datetime.now(UTC)).adds.field("path").to_pylist():
        return False
    pq.write_table(pa.table({"id": pa.array([], pa.string())}), content := io.BytesIO())
    ledger.storage.write(_FENCE_PATH, content.getvalue())
    size = content.getbuffer().nbytes
    fence = AddFile(
        _FENCE_PATH, {"kind": "fence", "day": None}, size, time.time_ns() // 10**6, False, '{"numRecords":0}'
    )
    ledger.append(snapshot, [Action(add=fence)])
    return True


def _raise_format(ledger: Ledger, snapshot: Snapshot) -> bool:
    if needed := _is_format_1(snapshot):
        _alter(ledger, snapshot, configuration=snapshot.metadata.configuration | {FORMAT_PROPERTY: "2"})
    return needed


def _add_columns(ledger: Ledger, snapshot: Snapshot) -> bool:
    """For other readers of Delta. No file is rewritten, so a new optional column needs no step of its own."""
    if schema := schema_with(snapshot.metadata.schema_string, table_schema()):
        _alter(ledger, snapshot, schema_string=schema)
    return bool(schema)


def _alter(ledger: Ledger, snapshot: Snapshot, **changes: object) -> None:
    ledger.append(snapshot, [Action(meta_data=msgspec.structs.replace(snapshot.metadata, **changes))])


def _store_billing(ledger: Ledger, snapshot: Snapshot) -> bool:
    """In the same commit, the control events of format 1 get their audit columns."""
    if snapshot.controls(Billing):
        return False
    added = snapshot.store.write(control.KIND, control_rows(controls_with_billing(snapshot), ()), compacted=True)
    ledger.commit(snapshot, Change(added, snapshot.files("control")))
    return True


def controls_with_billing(snapshot: Snapshot) -> list[ControlEvent]:
    """All changes in a ledger that has not stored its currency and zone yet, and then one that stores them."""
    now = datetime.now(UTC)
    set_at = max(now, snapshot.all_controls.last_set_at + MICROSECOND)
    # Its id tells which ledger a backup is of, also if the backup was made before the migration.
    first = {"id": str(snapshot.table_id), "set_at": set_at, "made_at": now, "actor": "settings"}
    events = [event for kind in CONTROL_TYPES.values() for event in snapshot.all_controls.of_type(kind)]
    return [*events, msgspec.structs.replace(snapshot.billing, **first)]


def _drop_equal_shares(ledger: Ledger, snapshot: Snapshot) -> bool:
    """Format 1 kept these summaries of its files of calls, for a split of GPU time that it alone made."""
    if summaries := snapshot.files("gpu_share"):
        ledger.commit(snapshot, Change(removed=summaries))
    return bool(summaries)


def _store_lasting_changes(ledger: Ledger, snapshot: Snapshot) -> bool:
    """Those that a backup lacks, if one was put in the ledger's place by hand."""
    if events := ledger.witness.missing_from(snapshot):
        ledger.commit(snapshot, Change(snapshot.store.write(control.KIND, control_rows(events, ()))))
    return bool(events)


def _is_format_1(snapshot: Snapshot) -> bool:
    return snapshot.metadata.configuration[FORMAT_PROPERTY] == "1"


STEPS: tuple[MigrationStep, ...] = (
    _fence_off_format_1,
    _raise_format,
    _add_columns,
    _store_billing,
    _drop_equal_shares,
)
