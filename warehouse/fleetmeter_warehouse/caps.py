"""Where each credential's cap stands in the ledger."""

from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from fleetmeter_core.aimd import Cap
from fleetmeter_warehouse.columns import group_rows
from fleetmeter_warehouse.kinds.cap import STATE_COLUMNS
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.files import FileStore


class Standing(NamedTuple):
    cap: Cap
    sequence: int = 0
    # Of the last change, if there was one.
    changed_at: datetime | None = None
    reason: str | None = None


def standing_caps(snapshot: Snapshot) -> dict[str, Standing]:
    return dict(_standing_in(snapshot.store, tuple(snapshot.files("cap"))))


def standing_after(earlier: dict[str, Standing], rows: Iterable[dict[str, Any]]) -> dict[str, Standing]:
    standing = dict(earlier)
    for row in sorted(rows, key=lambda row: row["sequence"]):
        cap = Cap(row["cap"], *(row[name] or 0 for name in STATE_COLUMNS))
        before = standing.get(row["credential"], Standing(cap))
        change = (row["changed_at"], row["reason"]) if row["reason"] else (before.changed_at, before.reason)
        standing[row["credential"]] = Standing(cap, row["sequence"], *change)
    return standing


@lru_cache(maxsize=1)
def _standing_in(store: FileStore, files: tuple[DataFile, ...]) -> dict[str, Standing]:
    return standing_after({}, (row for file in files for row in _last_rows(store, file)))


@lru_cache(maxsize=8192)
def _last_rows(store: FileStore, file: DataFile) -> list[dict[str, Any]]:
    """Each credential's last row for each reason. Among them are its last change and its last state."""
    rows: pa.Table = store.read(file).sort_by([("sequence", "descending")])
    return list(rows.take(group_rows(rows["credential"], rows["reason"]).first_rows).to_pylist())
