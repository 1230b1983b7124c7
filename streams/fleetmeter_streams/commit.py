"""Stage 7: one commit holds a batch's files and the positions that it was read up to, all or none."""

from collections.abc import Callable, Hashable, Sequence
from datetime import datetime

import msgspec

from fleetmeter_core.events.control import UNORDERED, ControlEvent
from fleetmeter_core.events.erasure import Erasure
from fleetmeter_core.records import Chunk
from fleetmeter_core.times import MICROSECOND
from fleetmeter_warehouse.ledger import Change, Conflict, DataFile, Ledger, Snapshot


class StalePosition(Exception):
    """The ledger is not where a chunk starts: another worker has read that log since. Nothing was committed."""


class WrittenFiles:
    """The files that a batch has written. After losing a race to commit, it writes only those whose rows changed."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Hashable, list[DataFile]]] = {}

    def once(self, name: str, inputs: Hashable, write: Callable[[], list[DataFile]]) -> list[DataFile]:
        if name not in self._by_name or self._by_name[name][0] != inputs:
            self._by_name[name] = inputs, write()
        return self._by_name[name][1]


def put_in_order(snapshot: Snapshot, events: Sequence[ControlEvent], now: datetime) -> list[ControlEvent]:
    """Give each event that names no `set_at` one after every stored event's, whatever the clocks say."""
    ordered, last = [], snapshot.all_controls.last_set_at if events else now
    for event in events:
        if event.set_at == UNORDERED:
            event = msgspec.structs.replace(event, set_at=max(now, last + MICROSECOND), made_at=now)
        ordered.append(event)
        last = max(last, event.set_at)
    return ordered


def positions_after(snapshot: Snapshot, chunks: Sequence[Chunk]) -> dict[str, int]:
    """Raises StalePosition unless the chunks go on from where the snapshot stopped."""
    positions: dict[str, int] = {}
    for chunk in chunks:
        expected = positions.get(chunk.log, snapshot.position(chunk.log))
        if expected not in (None, chunk.start):
            raise StalePosition(f"{chunk.log} was read from {chunk.start}, but the ledger is at {expected}")
        positions[chunk.log] = chunk.end
    return positions


def commit(ledger: Ledger, snapshot: Snapshot, change: Change) -> bool:
    """Return False if another writer committed first, so that the batch must be checked against its commit too."""
    try:
        if change.added or change.removed or change.positions:
            ledger.commit(snapshot, change)
    except Conflict:
        return False
    return True


def commit_derived(
    ledger: Ledger,
    source: Snapshot,
    added: list[DataFile],
    replaced_in: Callable[[Snapshot], list[DataFile] | None],
    *,
    changes_rows: bool = False,
) -> None:
    """Commit files that were made from `source`, after whatever has been committed since, or else delete them.

    `replaced_in` gives the files whose place they take in a later snapshot, or None if another writer's work stands.
    """
    # The files may name a user who has been forgotten meanwhile.
    while (newest := ledger.snapshot()).controls(Erasure) == source.controls(Erasure):
        if (removed := replaced_in(newest)) is None:
            break
        if commit(ledger, newest, Change(added, removed, changes_rows=changes_rows)):
            return
    newest.store.discard(file for file in added if not newest.holds(file))
