"""What a report can take from the stored day rollups: the times between two midnights that it needs uncut."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fleetmeter_warehouse.columns import integers
from fleetmeter_warehouse.day_rollups import FileRun, day_rollup_with, file_runs, stored_names
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.files import FileReader
from fleetmeter_warehouse.reports.file_rollup import Shape, Span, bucket_of, starts_within
from fleetmeter_warehouse.rollups import START, rollup_schema
from fleetmeter_warehouse.schema import TIME


@dataclass(frozen=True)
class StoredRollup:
    snapshot: Snapshot
    file: DataFile
    run: FileRun
    shape: Shape
    # The part of the run's time that it serves, and the starts of the buckets that this touches.
    span: Span
    starts: tuple[int, ...]
    # Its span ends only where the run does, or at a midnight, so other reports will want the same.
    whole = True

    @property
    def key(self) -> Hashable:
        return self.file.name, self.shape, self.span, self.starts

    def rest_of(self, wanted: Span) -> Span:
        """What it leaves to the run's own files. A run has one midnight at most, so that lies on one side."""
        if self.span[0] == self.run.span[0]:
            return max(wanted[0], self.span[1]), wanted[1]
        return wanted[0], min(wanted[1], self.span[0])

    def table(self) -> pa.Table:
        """Several rows may have the same keys."""
        with self.snapshot.store.open(self.file) as reader:
            # An empty text stands for null, which may be anywhere.
            sought = {name: values for name, values in self.shape.filters.values if "" not in values}
            groups: Sequence[int | None] = reader.groups_with(sought) if self.shape.filters.values else [None]
            found = [rows for group in groups for rows in self._rows_in(reader, group)]
        return pa.concat_tables(found or [rollup_schema(self.shape.keys, self.shape.measures).empty_table()])

    def _rows_in(self, reader: FileReader, group: int | None) -> Iterator[pa.Table]:
        def read(*columns: str) -> pa.Table:
            return reader.read(stored_names(columns), group).rename_columns(columns)

        filters = self.shape.filters
        passing = filters.passes(read(*filters.columns)) if filters.values else np.True_
        if passing.any():
            rows = read(START, *self.shape.keys, *self.shape.measures)
            times_us = np.maximum(integers(rows[START]), self.run.span[0])
            kept = passing & (times_us >= self.span[0]) & (times_us < self.span[1])
            buckets = pa.array(bucket_of(times_us[kept], self.starts), TIME)
            yield (rows if kept.all() else rows.filter(kept)).set_column(0, START, buckets)


def stored_rollups(
    snapshot: Snapshot, files: Sequence[DataFile], shape: Shape, wanted: Span, starts: Sequence[int]
) -> Iterator[StoredRollup]:
    """`files` are those of the wanted span, and `starts` those of its buckets."""
    rollup, days = day_rollup_with({*shape.keys, *shape.measures, *shape.filters.columns}), {it.day for it in files}
    stored = {file.note: file for file in snapshot.files("day_rollup") if file.day in days}
    if not (rollup and stored):
        return
    for run in file_runs(snapshot, days):
        if file := stored.get(run.note(rollup)):
            parts = pairwise((run.span[0], *run.starts[1:], run.span[1]))
            inside = (part for part in parts if wanted[0] <= part[0] and part[1] <= wanted[1])
            if uncut := [part for part in inside if len(starts_within(starts, part)) == 1]:
                span = uncut[0][0], uncut[-1][1]
                yield StoredRollup(snapshot, file, run, shape, span, starts_within(starts, span))
