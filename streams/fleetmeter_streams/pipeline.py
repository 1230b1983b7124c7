"""One batch, through the stages: decode, check, deduplicate, merge, price, speed, caps and commit.

Until the commit, a crash leaves only files that no commit names. Maintenance deletes those, and the records are read
again. After the commit, the records are behind the ledger's positions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from functools import partial
from itertools import compress
from operator import attrgetter

import msgspec
import numpy as np
import pyarrow as pa

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.erasure import Forgotten
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.erasure import Erasure
from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_core.events.kind import EventKind
from fleetmeter_core.events.observations import OBSERVATION
from fleetmeter_core.events.traffic import CALL, THROTTLE
from fleetmeter_core.records import Chunk
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_streams.caps import fold_caps
from fleetmeter_streams.check import check, nodes_ahead
from fleetmeter_streams.commit import WrittenFiles, commit, positions_after, put_in_order
from fleetmeter_streams.decode import decode
from fleetmeter_streams.deduplicate import RepeatFinder, sift_controls
from fleetmeter_streams.forget import calls_without, reject_without
from fleetmeter_streams.observed import amendment_for
from fleetmeter_streams.price import price
from fleetmeter_streams.rejects import Reject, Unusable
from fleetmeter_streams.restate import Restated, Restatement, Rules
from fleetmeter_streams.summaries import write_new_calls
from fleetmeter_warehouse.columns import Flags, Integers
from fleetmeter_warehouse.kinds import all_kinds, cap, control, reject, spool_count
from fleetmeter_warehouse.ledger import Change, DataFile, Ledger, Snapshot
from fleetmeter_warehouse.ledger.controls import control_rows

# Names a line's origin, given its record (from 0) and its number in that record (from 1).
Locate = Callable[[int, int], str]


@dataclass
class Result:
    """What a batch did. Each event is stored, repeated or rejected, unless its import was undone."""

    stored: int = 0
    # Each repeat's place among all the lines of the records, counted from 0.
    repeated_lines: Integers = field(default_factory=lambda: np.empty(0, np.int64))
    rejects: list[Reject] = field(default_factory=list)
    # The new control events, as they are stored.
    controls: list[ControlEvent] = field(default_factory=list)
    nodes_ahead: list[str] = field(default_factory=list)
    # What its prices, voids and reassignments did to the calls that were already stored.
    repriced_calls: int = 0
    voided_calls: int = 0
    moved_calls: int = 0
    cost_change: Decimal = Decimal(0)

    @property
    def repeated(self) -> int:
        return len(self.repeated_lines)


@dataclass
class Sender:
    """What the sender of a batch knows about it."""

    locate: Locate
    # What it set aside itself.
    rejects: Sequence[Reject] = ()
    # Whether the ledger holds a reject already, which is then reported but not stored again.
    is_known: Callable[[Reject], bool] | None = None
    # For the control events that name none. Without it, their origin stands in.
    actor: str | None = None
    # The parts of the logs that the records were read from, if they were.
    chunks: Sequence[Chunk] = ()
    # Whether the records are imported. They are then no news about any credential, and move no cap.
    is_import: bool = False

    @classmethod
    def named(cls, origin: str, actor: str | None = None) -> Sender:
        return cls(lambda record, line: f"{origin}, line {line}", actor=actor)


@dataclass
class _NewEvents:
    """The part of a batch that a snapshot does not hold."""

    flags: dict[EventKind, Flags]
    rules: Rules
    result: Result


class Pipeline:
    def __init__(self, records: Sequence[bytes], sender: Sender, aimd: AimdSettings, changed_at: datetime) -> None:
        """`changed_at` is that of the ledger's latest change. If a clock says less, it may be the one that is wrong."""
        self._sender, self._aimd = sender, aimd
        self._now = fleet_clock.now()
        self._batch = decode(records)
        check(self._batch, max(self._now, changed_at) if sender.chunks else self._now, from_log=bool(sender.chunks))
        self._forgotten = Forgotten(())
        self._finders = self._new_finders()
        self._restatement: Restatement | None = None
        self._written = WrittenFiles()

    def preview(self, snapshot: Snapshot) -> Result:
        """Tell new events from repeats, and write nothing."""
        return self._deduplicate(snapshot).result

    def run(self, ledger: Ledger) -> Result:
        chunks = self._sender.chunks
        checksums = {chunk.log: chunk.checksum for chunk in chunks if chunk.checksum is not None}
        while True:
            snapshot = ledger.snapshot()
            positions = positions_after(snapshot, chunks)
            new = self._deduplicate(snapshot)
            restated = self._restate(snapshot, new.rules)
            added = [
                *restated.added,
                *self._write_events(snapshot, new),
                *self._write_caps(snapshot, new),
                *self._write_controls(snapshot, new.result.controls),
                *self._write_rejects(snapshot, new.result.rejects),
                *self._write_counts(snapshot),
            ]
            change = Change(added, [*restated.removed], positions, checksums)
            if amendment := amendment_for(snapshot, self._new_rows(OBSERVATION, new), self._new_rows(CALL, new)):
                amendment.add_to(change, snapshot, new.rules)
            if commit(ledger, snapshot, change):
                return replace(
                    new.result,
                    repriced_calls=restated.repriced_calls,
                    voided_calls=restated.voided_calls,
                    moved_calls=restated.moved_calls,
                    cost_change=restated.cost_change,
                )

    def _deduplicate(self, snapshot: Snapshot) -> _NewEvents:
        self._forget(snapshot)
        sifted_controls = sift_controls(snapshot, self._batch.controls)
        signed = [self._signed(*entry) for entry in compress(self._batch.controls, sifted_controls.new)]
        controls = put_in_order(snapshot, signed, self._now)
        rules = Rules(snapshot, controls)
        by_kind = {finder.kind: finder.sift(snapshot, rules.voided_imports) for finder in self._finders}
        sifted = [sifted_controls, *by_kind.values()]
        unusable = [*self._batch.unusable, *(conflict for part in sifted for conflict in part.conflicts)]
        rejects = [*self._sender.rejects, *map(self._reject, sorted(unusable, key=attrgetter("line")))]
        result = Result(
            stored=sum(int(part.new.sum()) for part in sifted),
            repeated_lines=np.sort(np.concatenate([part.repeated_lines for part in sifted])),
            rejects=[reject_without(reject, self._forgotten) for reject in rejects] if self._forgotten else rejects,
            controls=controls,
            nodes_ahead=nodes_ahead(self._batch.events[CALL], self._now),
        )
        return _NewEvents({kind: part.new for kind, part in by_kind.items()}, rules, result)

    def _forget(self, snapshot: Snapshot) -> None:
        """Take forgotten users out of the batch, before it is compared with the ledger."""
        batch = self._batch
        arriving = [event for _, event in batch.controls if isinstance(event, Erasure)]
        forgotten = Forgotten([*snapshot.controls(Erasure), *arriving])
        if forgotten.checksum != self._forgotten.checksum:
            for kind in (CALL, OBSERVATION):
                batch.events[kind] = calls_without(batch.events[kind], forgotten)
            batch.controls = [(line, forgotten.event(event)) for line, event in batch.controls]
            self._forgotten, self._finders, self._written = forgotten, self._new_finders(), WrittenFiles()

    def _new_finders(self) -> list[RepeatFinder]:
        return [RepeatFinder(kind, events) for kind, events in self._batch.events.items() if len(events)]

    def _restate(self, snapshot: Snapshot, rules: Rules) -> Restated:
        """Apply the batch's prices and voids to the calls that are stored already."""
        if self._restatement is None or self._restatement.rules.key != rules.key:
            self._restatement = Restatement(rules)
        return self._restatement.of(snapshot, rules.files_in_reach(snapshot))

    def _write_events(self, snapshot: Snapshot, new: _NewEvents) -> list[DataFile]:
        def write(kind: EventKind) -> list[DataFile]:
            return _WRITERS.get(kind, _write_as_sent)(snapshot, kind, self._new_rows(kind, new), new.rules)

        files = []
        for kind, is_new in new.flags.items():
            if is_new.any():
                files += self._written.once(kind.name, (new.rules.key, is_new.tobytes()), partial(write, kind))
        return files

    def _write_caps(self, snapshot: Snapshot, new: _NewEvents) -> list[DataFile]:
        if self._sender.is_import:
            return []
        calls = self._new_rows(CALL, new, ["credential", "outcome", "ended_at"])
        caps = fold_caps(snapshot, calls, self._new_rows(THROTTLE, new), self._aimd, from_log=bool(self._sender.chunks))
        return [] if caps is None else snapshot.store.write(cap.KIND, caps)

    def _write_controls(self, snapshot: Snapshot, events: list[ControlEvent]) -> list[DataFile]:
        if not events:
            return []
        stored = (event for kind in {type(event) for event in events} for event in snapshot.controls(kind))
        inputs = snapshot.all_controls.files
        return self._written.once(
            "control", inputs, lambda: snapshot.store.write(control.KIND, control_rows(events, stored))
        )

    def _write_rejects(self, snapshot: Snapshot, rejects: list[Reject]) -> list[DataFile]:
        is_known = self._sender.is_known
        if not (rejects := [item for item in rejects if not (is_known and is_known(item))]):
            return []
        columns = {name: [getattr(item, name) for item in rejects] for name in ("reason", "origin", "fields")}
        rows = pa.table({"rejected_at": pa.repeat(self._now, len(rejects)), **columns}, schema=reject.KIND.schema)
        return self._written.once("reject", tuple(rejects), lambda: snapshot.store.write(reject.KIND, rows))

    def _write_counts(self, snapshot: Snapshot) -> list[DataFile]:
        if not (counts := [count for chunk in self._sender.chunks for count in chunk.counts]):
            return []
        kind = spool_count.KIND
        return self._written.once(kind.name, (), lambda: snapshot.store.write(kind, spool_count.count_rows(counts)))

    def _new_rows(self, kind: EventKind, new: _NewEvents, columns: list[str] | None = None) -> pa.Table:
        events = self._batch.events[kind]
        events = events.select(columns) if columns else events
        return events if kind not in new.flags or new.flags[kind].all() else events.filter(new.flags[kind])

    def _signed(self, line: int, event: ControlEvent) -> ControlEvent:
        actor = event.actor or self._sender.actor or self._sender.locate(*self._batch.place(line))
        return msgspec.structs.replace(event, actor=actor[:NAME_LENGTH_MAX])

    def _reject(self, unusable: Unusable) -> Reject:
        place = self._batch.place(unusable.line)
        return Reject(unusable.reason, self._sender.locate(*place), unusable.fields, *place, unusable.partial)


def _write_as_sent(snapshot: Snapshot, kind: EventKind, events: pa.Table, rules: Rules) -> list[DataFile]:
    return snapshot.store.write(all_kinds()[kind.name], events)


def _write_priced(snapshot: Snapshot, kind: EventKind, calls: pa.Table, rules: Rules) -> list[DataFile]:
    return write_new_calls(snapshot.store, price(calls, rules.book, rules.moves))


# The kinds of event that later stages add to. Any other is stored as it was sent.
_WRITERS = {CALL: _write_priced}
