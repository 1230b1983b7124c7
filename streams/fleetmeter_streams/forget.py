"""The rule of `fleetmeter_core.erasure`, over tables. Every batch passes it, so a late call brings no name back."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.erasure import Forgotten
from fleetmeter_core.events.erasure import Erasure
from fleetmeter_streams.rejects import Reject
from fleetmeter_warehouse.columns import Flags, flags, integers
from fleetmeter_warehouse.ledger import Ledger, Snapshot

# A position: the checksum of the users who are known to be gone from every file.
ERASED = "#erased"

_ENTRIES = pa.list_(pa.struct([("key", pa.string()), ("value", pa.string())]))


def forgotten_in(snapshot: Snapshot) -> Forgotten:
    return Forgotten(snapshot.controls(Erasure))


def is_erasing(snapshot: Snapshot) -> bool:
    """Whether some file may still hold a forgotten user."""
    return bool(snapshot.controls(Erasure)) and snapshot.position(ERASED) != forgotten_in(snapshot).checksum


def forgotten_rows(users: pa.ChunkedArray, forgotten: Forgotten) -> Flags:
    names = list(filter(forgotten.stand_in, users.unique().to_pylist()))
    return flags(pc.is_in(users, pa.array(names, pa.string()))) if names else np.zeros(len(users), bool)


def calls_without(calls: pa.Table, forgotten: Forgotten) -> pa.Table:
    """The same table if it names nobody. A tag that repeats its call's user goes too."""
    if not (rows := forgotten_rows(calls["user"], forgotten)).any():
        return calls
    if calls["tags"].null_count < len(calls):
        tags = calls["tags"].combine_chunks()
        entries = tags.cast(_ENTRIES)
        owners, (keys, values) = integers(entries.value_parent_indices()), entries.flatten().flatten()
        kept = ~(rows[owners] & flags(pc.equal(values, calls["user"].take(owners)).fill_null(False)))
        counts = np.bincount(owners[kept], minlength=len(calls))
        offsets = pa.array(np.append(0, counts.cumsum()), pa.int32())
        tags = pa.MapArray.from_arrays(offsets, keys.filter(kept), values.filter(kept), mask=pa.array(counts == 0))
        calls = with_column(calls, "tags", tags)
    return with_nulls(calls, "user", rows)


def changes_without(changes: pa.Table, forgotten: Forgotten) -> pa.Table:
    changes = _mapped(changes, forgotten.text, "actor", "reason", "subject")
    return _mapped(changes, lambda text: json_without(text, forgotten), "body", "before", "after")


def rejects_without(rejects: pa.Table, forgotten: Forgotten) -> pa.Table:
    return _mapped(_mapped(rejects, forgotten.text, "reason"), lambda text: json_without(text, forgotten), "fields")


def reject_without(reject: Reject, forgotten: Forgotten) -> Reject:
    fields = reject.fields and json_without(reject.fields, forgotten)
    return reject._replace(reason=forgotten.text(reject.reason), fields=fields)


def json_without(text: str, forgotten: Forgotten) -> str:
    return forgotten.json(text.encode()).decode()


def with_nulls(rows: pa.Table, name: str, where: Flags) -> pa.Table:
    # Unlike `if_else`, this leaves none of the old bytes behind the nulls, and takes a map.
    return with_column(rows, name, rows[name].take(pa.array(np.arange(len(rows)), mask=where)))


def with_column(rows: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), rows.schema.field(name), values)


def _mapped(rows: pa.Table, change: Callable[[str], str], *names: str) -> pa.Table:
    """The same table if no value changes."""
    for name in names:
        before = rows[name].unique().drop_null()
        after = pa.array(map(change, before.to_pylist()), pa.string())
        if not after.equals(before):
            rows = with_column(rows, name, after.take(pc.index_in(rows[name], before)))
    return rows


def despite_erasures[Outcome](ledger: Ledger, work: Callable[[], Outcome]) -> Outcome:
    """An erasure deletes the files that it replaces at once, even under one who is reading them."""
    while True:
        before = ledger.snapshot()
        try:
            return work()
        except FileNotFoundError:
            if (newest := ledger.snapshot()) is before or not forgotten_in(newest):
                raise
