"""Stage 3: tells new events from repeats, with no time limit, by looking them up in the ledger itself.

An identity includes the event's time, so only the row groups that span one of the batch's times need be read.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import LABELS
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.kind import EventKind
from fleetmeter_core.events.observations import OBSERVATION
from fleetmeter_core.events.traffic import CALL
from fleetmeter_core.times import from_microseconds
from fleetmeter_streams.dropped import is_near_sums, were_dropped
from fleetmeter_streams.reassign import sent_tenants, with_tenants
from fleetmeter_streams.rejects import LINE, Unusable, known_fields, unusable_rows
from fleetmeter_streams.summed_guard import SummedGuard
from fleetmeter_warehouse.columns import Flags, Integers, differ, flags, group_rows, integers
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.files import FileReader
from fleetmeter_warehouse.schema import detail_columns

_TOO_LATE = "retention has summed up the calls of that time, so it cannot be told whether this one is among them"


@dataclass
class Sifted:
    # For each event, whether the ledger lacks it.
    new: Flags
    repeated_lines: Integers
    # The lines that have a stored event's identity and other contents.
    conflicts: list[Unusable]


def sift_controls(snapshot: Snapshot, arriving: list[tuple[int, ControlEvent]]) -> Sifted:
    types = {type(event) for _, event in arriving}
    known = {(type(event), event.id): event for kind in types for event in snapshot.controls(kind)}
    guard, new, repeated, conflicts = SummedGuard(snapshot), [], [], []
    for line, event in arriving:
        if (type(event), event.id) not in known and (refusal := guard.refusal(event)):
            new.append(False)
            conflicts.append(Unusable(line, refusal, known_fields(event)))
            continue
        first = known.setdefault((type(event), event.id), event)
        new.append(first is event)
        if first is event:
            continue
        if event.decision == first.decision:
            repeated.append(line)
        else:
            reason = "already stored with other contents. The first was kept. To change it, send one with a new id"
            conflicts.append(Unusable(line, reason, known_fields(event)))
    return Sifted(np.array(new, bool), np.array(repeated, np.int64), conflicts)


class RepeatFinder:
    """Sifts one batch's events of a kind. It remembers each file's answer, so asking again reads only new files."""

    def __init__(self, kind: EventKind, events: pa.Table) -> None:
        self.kind = kind
        self.events = events
        self._columns = [name for name in events.column_names if name != LINE]
        self._details = {column.name for column in detail_columns(kind)}
        self._times_us = np.sort(integers(events[kind.time]))
        self._suspects: dict[str, list[pa.Table]] = {}

    def sift(self, snapshot: Snapshot, voided_imports: Collection[str]) -> Sifted:
        sifted, events = self._sift_by_rows(snapshot, voided_imports), self.events
        if self.kind is CALL and (dropped := sifted.new & were_dropped(snapshot, events)).any():
            sifted.new &= ~dropped
            sifted.repeated_lines = np.append(sifted.repeated_lines, integers(events[LINE])[dropped])
        elif self.kind is OBSERVATION and (late := sifted.new & is_near_sums(snapshot, events)).any():
            sifted.new &= ~late
            sifted.conflicts += unusable_rows(self.kind.name, events.filter(late), [_TOO_LATE] * int(late.sum()))
        return sifted

    def _sift_by_rows(self, snapshot: Snapshot, voided_imports: Collection[str]) -> Sifted:
        since, until = (from_microseconds(int(at_us)) for at_us in (self._times_us[0], self._times_us[-1] + 1))
        files = snapshot.files(self.kind.name, since, until)
        stored = [rows for file in files for rows in self._suspects_in(snapshot, file)]
        both = pa.concat_tables([*stored, self.events.select(self._columns)])
        stored_count = len(both) - len(self.events)
        live = ~is_voided(both, voided_imports)
        first_of_event = _first_rows(self.kind, both, live)[stored_count:]
        is_first = first_of_event == np.arange(stored_count, len(both))
        new = is_first & live[stored_count:]
        repeats = np.flatnonzero(~is_first & live[stored_count:])
        if not len(repeats):
            return Sifted(new, repeats, [])
        copies, originals = self.events.take(repeats), both.take(first_of_event[repeats])
        reasons = self._differences(copies, originals)
        conflicting = np.zeros(len(copies), bool)
        conflicting[list(reasons)] = True
        conflicts = unusable_rows(self.kind.name, copies.filter(conflicting), [reasons[row] for row in sorted(reasons)])
        return Sifted(new, integers(copies[LINE])[~conflicting], list(conflicts))

    def _differences(self, copies: pa.Table, originals: pa.Table) -> dict[int, str]:
        """A reason for each row whose copy is not the same as its original."""
        reasons: dict[int, str] = {}
        for name in self._columns:
            copy, original = copies[name], originals[name]
            # A second import of a row is the same call.
            if name == "import_id" or copy.null_count == original.null_count == len(copy):
                continue
            differing = differ(copy, original)
            if name in self._details or name in LABELS:
                # A call that is sent again without its timing or a label is still the same call.
                differing &= flags(copy.is_valid())
            if name in LABELS:
                # So is one that has lost the label since, or was stored before the ledger had a column for it.
                differing &= flags(original.is_valid())
            for row in np.flatnonzero(differing).tolist():
                if row not in reasons:
                    reasons[row] = (
                        f"already stored with {name}={_shown(original[row])}, but this copy has {_shown(copy[row])}. "
                        f"The first was kept. If this is another {self.kind.name}, give it a new id"
                    )
        return reasons

    def _suspects_in(self, snapshot: Snapshot, file: DataFile) -> list[pa.Table]:
        if not self._has_time_within(file.first_us, file.last_us):
            return []
        if file.name not in self._suspects:
            self._suspects[file.name] = list(self._read_suspects(snapshot, file))
        return self._suspects[file.name]

    def _read_suspects(self, snapshot: Snapshot, file: DataFile) -> Iterator[pa.Table]:
        """The file's rows that have one of the batch's times, and one of its values in the identity's last field."""
        key = self.kind.identity[-1]
        with snapshot.store.open(file) as reader:
            for group, first_us, last_us in reader.time_spans():
                if not self._has_time_within(first_us, last_us):
                    continue
                times_us = integers(reader.read([self.kind.time], group)[0])
                rows = np.flatnonzero((times_us >= self._times_us[0]) & (times_us <= self._times_us[-1]))
                rows = rows[self._has_time(times_us[rows])]
                if not len(rows):
                    continue
                keys = reader.read([key], group)[0].take(rows)
                # The smaller side is the one to hash.
                shared = self.events[key].filter(pc.is_in(self.events[key], keys))
                rows = rows[flags(pc.is_in(keys, shared))]
                if len(rows):
                    yield self._as_sent(reader, group, rows)

    def _as_sent(self, reader: FileReader, group: int, rows: Integers) -> pa.Table:
        """A call that was reassigned comes again with the tenant that it first had."""
        if "original_tenant" not in reader.columns:
            return reader.read(self._columns, group).take(rows)
        calls = reader.read([*self._columns, "original_tenant"], group).take(rows)
        return with_tenants(calls, sent_tenants(calls)).select(self._columns)

    def _has_time(self, times_us: Integers) -> Flags:
        """Searching in order is several times faster, and mostly finds nothing."""
        in_order = np.sort(times_us)
        return np.isin(times_us, in_order[self._times_us[self._times_us.searchsorted(in_order)] == in_order])

    def _has_time_within(self, first_us: int, last_us: int) -> bool:
        index = self._times_us.searchsorted(first_us)
        return bool(index < len(self._times_us) and self._times_us[index] <= last_us)


def _first_rows(kind: EventKind, events: pa.Table, live: Flags) -> Integers:
    """For each live row, the first live one with its identity."""
    times_us = integers(events[kind.time])
    in_order = np.sort(times_us)
    # Few events share a microsecond, and only those need their ids compared.
    rivals = np.flatnonzero(np.isin(times_us, in_order[1:][in_order[1:] == in_order[:-1]]) & live)
    groups = group_rows(*(events[name].take(rivals) for name in kind.identity), times_us[rivals])
    first_rows = np.arange(len(events))
    first_rows[rivals] = rivals[groups.first_rows[groups.of_row]]
    return first_rows


def _shown(value: pa.Scalar) -> str:
    return str(value.as_py()) if value.is_valid else "null"


def is_voided(events: pa.Table, voided_imports: Collection[str]) -> Flags:
    if not voided_imports or "import_id" not in events.column_names:
        return np.zeros(len(events), bool)
    return flags(pc.is_in(events["import_id"], pa.array(voided_imports, pa.string())))
