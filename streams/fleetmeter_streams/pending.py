"""A checked batch on its way into the ledger."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

import msgspec
import numpy as np
import pyarrow as pa

from fleetmeter_core.control.base import ControlEvent
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_streams.caps import fold_caps
from fleetmeter_streams.costs import costs
from fleetmeter_streams.decode import Batch, Unusable
from fleetmeter_streams.rejects import Reject, known_fields
from fleetmeter_streams.repeats import RepeatFinder
from fleetmeter_streams.restate import Restatement, Rules
from fleetmeter_warehouse.columns import Flags, Integers
from fleetmeter_warehouse.kinds import call, cap, control, reject, throttle
from fleetmeter_warehouse.ledger import Change, DataFile, Snapshot
from fleetmeter_warehouse.schema import Kind

# Names a line's origin, given its record (from 0) and its number in that record (from 1).
Locate = Callable[[int, int], str]


@dataclass
class Result:
    """What a batch did. Each call, throttle and control event is stored, repeated or rejected, unless it is void."""

    stored: int = 0
    # Each repeat's place among all the lines of the records, counted from 0.
    repeated_lines: Integers = field(default_factory=lambda: np.empty(0, np.int64))
    rejects: list[Reject] = field(default_factory=list)
    # What its prices and voids did to the calls that were already stored.
    repriced_calls: int = 0
    voided_calls: int = 0
    cost_change: Decimal = Decimal(0)

    @property
    def repeated(self) -> int:
        return len(self.repeated_lines)


class PendingBatch:
    """Works out a batch's change against a snapshot. When a newer one turns up, what still holds is not done again."""

    def __init__(
        self, batch: Batch, locate: Locate, rejects: Sequence[Reject], aimd: AimdSettings, now: datetime
    ) -> None:
        self._batch = batch
        self._locate = locate
        self._given_rejects = rejects
        self._aimd = aimd
        self._now = now
        self._calls = RepeatFinder(call.KIND, batch.calls)
        self._throttles = RepeatFinder(throttle.KIND, batch.throttles)
        self._restatement: Restatement | None = None
        self._written: dict[str, tuple[Hashable, list[DataFile]]] = {}

    def sift(self, snapshot: Snapshot) -> Result:
        """Tell new events from repeats. Nothing is written."""
        self._new_controls, repeated_controls, control_conflicts = _sift_controls(snapshot, self._batch.controls)
        self._rules = Rules(snapshot, self._new_controls)
        calls, throttles = self._calls.sift(snapshot, self._rules.voided_imports), self._throttles.sift(snapshot)
        self._new_calls, self._new_throttles = calls.new, throttles.new
        unusable = sorted(
            (*self._batch.unusable, *control_conflicts, *calls.conflicts, *throttles.conflicts), key=lambda u: u.line
        )
        repeated = (calls.repeated_lines, throttles.repeated_lines, np.array(repeated_controls, np.int64))
        return Result(
            stored=int(calls.new.sum() + throttles.new.sum()) + len(self._new_controls),
            repeated_lines=np.sort(np.concatenate(repeated)),
            rejects=[*self._given_rejects, *map(self._reject, unusable)],
        )

    def prepare(self, snapshot: Snapshot) -> tuple[Change, Result]:
        """Write the files that would make this batch the commit after `snapshot`."""
        result = self.sift(snapshot)
        rules = self._rules
        calls = _only(self._batch.calls, self._new_calls)
        throttles = _only(self._batch.throttles, self._new_throttles)
        if self._restatement is None or self._restatement.rules.key != rules.key:
            self._restatement = Restatement(rules)
        restated = self._restatement.of(snapshot, rules.files_in_reach(snapshot))
        result.repriced_calls, result.voided_calls = restated.repriced_calls, restated.voided_calls
        result.cost_change = restated.cost_change

        def write(kind: Kind, inputs: Hashable, rows: Callable[[], pa.Table]) -> list[DataFile]:
            if kind.name not in self._written or self._written[kind.name][0] != inputs:
                self._written[kind.name] = inputs, snapshot.store.write(kind, rows())
            return self._written[kind.name][1]

        added = restated.added
        if len(calls):
            inputs = (rules.key, self._new_calls.tobytes())
            added += write(call.KIND, inputs, lambda: calls.append_column("cost", costs(calls, rules.book)))
        if len(throttles):
            added += write(throttle.KIND, self._new_throttles.tobytes(), lambda: throttles)
        if self._new_controls:
            added += write(control.KIND, len(self._new_controls), lambda: _control_rows(self._new_controls))
        if result.rejects:
            added += write(reject.KIND, tuple(result.rejects), lambda: self._reject_rows(result.rejects))
        if (caps := fold_caps(snapshot, calls, throttles, self._aimd)) is not None:
            added += snapshot.store.write(cap.KIND, caps)
        return Change(added, restated.removed), result

    def _reject(self, unusable: Unusable) -> Reject:
        place = self._batch.place(unusable.line)
        return Reject(unusable.reason, self._locate(*place), unusable.fields, *place)

    def _reject_rows(self, rejects: list[Reject]) -> pa.Table:
        columns = {name: [getattr(item, name) for item in rejects] for name in ("reason", "origin", "fields")}
        return pa.table({"rejected_at": pa.repeat(self._now, len(rejects)), **columns}, schema=reject.KIND.schema)


def _only(events: pa.Table, wanted: Flags) -> pa.Table:
    return events if wanted.all() else events.filter(wanted)


def _sift_controls(
    snapshot: Snapshot, arriving: list[tuple[int, ControlEvent]]
) -> tuple[list[ControlEvent], list[int], list[Unusable]]:
    """The new events, the lines that repeat one, and those that reuse an id for other contents."""
    types = {type(event) for _, event in arriving}
    known = {(type(event), event.id): event for kind in types for event in snapshot.controls(kind)}
    new, repeated, conflicts = [], [], []
    for line, event in arriving:
        first = known.setdefault((type(event), event.id), event)
        if first is event:
            new.append(event)
        # A sender that left set_at to the clock gets another with each copy.
        elif msgspec.structs.replace(event, set_at=first.set_at) == first:
            repeated.append(line)
        else:
            reason = "already stored with other contents. The first was kept. To change it, send one with a new id"
            conflicts.append(Unusable(line, reason, known_fields(event)))
    return new, repeated, conflicts


def _control_rows(events: list[ControlEvent]) -> pa.Table:
    columns = {
        "type": [event.__struct_config__.tag for event in events],
        "id": [event.id for event in events],
        "set_at": [event.set_at for event in events],
        "body": [msgspec.json.encode(event).decode() for event in events],
    }
    return pa.table(columns, schema=control.KIND.schema)
