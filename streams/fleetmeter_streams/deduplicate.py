"""Deduplication with no time limit: a batch's events are looked up in the ledger itself.

An identity includes `ended_at`, so only the row groups that span one of the batch's times need be read.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_streams.check import unusable_rows
from fleetmeter_streams.decode import LINE, Unusable
from fleetmeter_warehouse.columns import Flags, Integers, differ, flags, group_rows, integers
from fleetmeter_warehouse.kinds.call import TIMING_COLUMNS
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.schema import Kind

# A second import of a row is the same call, and cost is derived.
_NOT_CONTENTS = ("import_id", "cost")
_TIMING_NAMES = {column.name for column in TIMING_COLUMNS}


@dataclass
class Sifted:
    new: Flags
    repeated_lines: Integers
    conflicts: list[Unusable]


class RepeatFinder:
    """Sifts one batch's events of a kind. It remembers each file's answer, so asking again reads only new files."""

    def __init__(self, kind: Kind, events: pa.Table) -> None:
        self.kind = kind
        self.events = events
        self._columns = [name for name in kind.schema.names if name != "cost"]
        self._times_us = np.sort(integers(events["ended_at"]))
        self._suspects: dict[str, list[pa.Table]] = {}

    def sift(self, snapshot: Snapshot, voided_imports: Collection[str] = ()) -> Sifted:
        stored = [rows for file in snapshot.files(self.kind.name) for rows in self._suspects_in(snapshot, file)]
        both = pa.concat_tables([*stored, self.events.select(self._columns)])
        stored_count = len(both) - len(self.events)
        live = ~is_voided(both, voided_imports)
        first_of_event = _first_rows(both, live)[stored_count:]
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
            if name in _NOT_CONTENTS:
                continue
            copy, original = copies[name], originals[name]
            differing = differ(copy, original)
            if name in _TIMING_NAMES:
                # A call that is sent again without its timing is still the same call.
                differing &= flags(copy.is_valid())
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
        """The file's rows that have one of the batch's times and one of its ids."""
        time_index = self.kind.schema.get_field_index("ended_at")
        with snapshot.store.open(file) as parquet:
            for group in range(parquet.num_row_groups):
                span = parquet.metadata.row_group(group).column(time_index).statistics
                if not self._has_time_within(span.min_raw, span.max_raw):
                    continue
                times_us = integers(parquet.read_row_group(group, ["ended_at"], use_threads=False)[0])
                rows = np.flatnonzero((times_us >= self._times_us[0]) & (times_us <= self._times_us[-1]))
                rows = rows[self._has_time(times_us[rows])]
                if not len(rows):
                    continue
                ids = parquet.read_row_group(group, ["id"], use_threads=False)[0].take(rows)
                # The smaller side is the one to hash.
                shared = self.events["id"].filter(pc.is_in(self.events["id"], ids))
                rows = rows[flags(pc.is_in(ids, shared))]
                if len(rows):
                    yield parquet.read_row_group(group, self._columns, use_threads=False).take(rows)

    def _has_time(self, times_us: Integers) -> Flags:
        """Searching in order is several times faster, and mostly finds nothing."""
        in_order = np.sort(times_us)
        return np.isin(times_us, in_order[self._times_us[self._times_us.searchsorted(in_order)] == in_order])

    def _has_time_within(self, first_us: int, last_us: int) -> bool:
        index = self._times_us.searchsorted(first_us)
        return bool(index < len(self._times_us) and self._times_us[index] <= last_us)


def _first_rows(events: pa.Table, live: Flags) -> Integers:
    """For each live row, the first live one with its identity."""
    times_us = integers(events["ended_at"])
    in_order = np.sort(times_us)
    # Few events share a microsecond, and only those need their ids compared.
    rivals = np.flatnonzero(np.isin(times_us, in_order[1:][in_order[1:] == in_order[:-1]]) & live)
    groups = group_rows(events["id"].take(rivals), events["node"].take(rivals), times_us[rivals])
    first_rows = np.arange(len(events))
    first_rows[rivals] = rivals[groups.first_rows[groups.of_row]]
    return first_rows


def _shown(value: pa.Scalar) -> str:
    return str(value) if value.is_valid else "null"


def is_voided(events: pa.Table, voided_imports: Collection[str]) -> Flags:
    if not voided_imports:
        return np.zeros(len(events), bool)
    return flags(pc.is_in(events["import_id"], pa.array(voided_imports, pa.string())))
