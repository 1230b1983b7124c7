"""A batch on its way into the ledger."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from operator import attrgetter

import msgspec
import numpy as np
import pyarrow as pa

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.traffic import CLOCK_LEAD_MAX
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_streams.caps import fold_caps
from fleetmeter_streams.check import check, nodes_ahead
from fleetmeter_streams.decode import Unusable, decode
from fleetmeter_streams.deduplicate import RepeatFinder
from fleetmeter_streams.price import costs
from fleetmeter_streams.rejects import Reject, known_fields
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
    nodes_ahead: list[str] = field(default_factory=list)
    # What its prices and voids did to the calls that were already stored.
    repriced_calls: int = 0
    voided_calls: int = 0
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
    call_lead_max: timedelta = CLOCK_LEAD_MAX


@dataclass
class _News:
    """The part of a batch that a snapshot does not hold."""

    controls: list[ControlEvent]
    calls: Flags
    throttles: Flags
    rules: Rules
    result: Result


class PendingBatch:
    """Works out a batch's change against a snapshot. When a newer one turns up, what still holds is not done again."""

    def __init__(self, records: Sequence[bytes], sender: Sender, aimd: AimdSettings) -> None:
        self._sender = sender
        self._aimd = aimd
        self._now = datetime.now(UTC)
        self._batch = decode(records)
        check(self._batch, self._now, sender.call_lead_max)
        self._calls = RepeatFinder(call.KIND, self._batch.calls)
        self._throttles = RepeatFinder(throttle.KIND, self._batch.throttles)
        self._restatement: Restatement | None = None
        self._written: dict[str, tuple[Hashable, list[DataFile]]] = {}

    def preview(self, snapshot: Snapshot) -> Result:
        """Tell new events from repeats, and write nothing."""
        return self._sift(snapshot).result

    def prepare(self, snapshot: Snapshot) -> tuple[Change, Result]:
        """Write the files that would make this batch the commit after `snapshot`."""
        news = self._sift(snapshot)
        if self._restatement is None or self._restatement.rules.key != news.rules.key:
            self._restatement = Restatement(news.rules)
        restated = self._restatement.of(snapshot, news.rules.files_in_reach(snapshot))
        result = replace(
            news.result,
            repriced_calls=restated.repriced_calls,
            voided_calls=restated.voided_calls,
            cost_change=restated.cost_change,
        )
        return Change([*restated.added, *self._write(snapshot, news)], restated.removed), result

    def _sift(self, snapshot: Snapshot) -> _News:
        controls, repeated_controls, control_conflicts = _sift_controls(snapshot, self._batch.controls)
        rules = Rules(snapshot, controls)
        calls, throttles = self._calls.sift(snapshot, rules.voided_imports), self._throttles.sift(snapshot)
        unusable = (*self._batch.unusable, *control_conflicts, *calls.conflicts, *throttles.conflicts)
        repeated = (calls.repeated_lines, throttles.repeated_lines, np.array(repeated_controls, np.int64))
        result = Result(
            stored=int(calls.new.sum() + throttles.new.sum()) + len(controls),
            repeated_lines=np.sort(np.concatenate(repeated)),
            rejects=[*self._sender.rejects, *map(self._reject, sorted(unusable, key=attrgetter("line")))],
            nodes_ahead=nodes_ahead(self._batch.calls, self._now),
        )
        return _News(controls, calls.new, throttles.new, rules, result)

    def _write(self, snapshot: Snapshot, news: _News) -> Iterator[DataFile]:
        def once(kind: Kind, inputs: Hashable, rows: Callable[[], pa.Table]) -> list[DataFile]:
            if kind.name not in self._written or self._written[kind.name][0] != inputs:
                self._written[kind.name] = inputs, snapshot.store.write(kind, rows())
            return self._written[kind.name][1]

        calls, throttles = _only(self._batch.calls, news.calls), _only(self._batch.throttles, news.throttles)
        if len(calls):
            inputs = (news.rules.key, news.calls.tobytes())
            yield from once(call.KIND, inputs, lambda: calls.append_column("cost", costs(calls, news.rules.book)))
        if len(throttles):
            yield from once(throttle.KIND, news.throttles.tobytes(), lambda: throttles)
        if news.controls:
            yield from once(control.KIND, len(news.controls), lambda: _control_rows(news.controls))
        is_known = self._sender.is_known
        if rejects := [item for item in news.result.rejects if not (is_known and is_known(item))]:
            yield from once(reject.KIND, tuple(rejects), lambda: self._reject_rows(rejects))
        if (caps := fold_caps(snapshot, calls, throttles, self._aimd)) is not None:
            yield from snapshot.store.write(cap.KIND, caps)

    def _reject(self, unusable: Unusable) -> Reject:
        place = self._batch.place(unusable.line)
        return Reject(unusable.reason, self._sender.locate(*place), unusable.fields, *place)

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
