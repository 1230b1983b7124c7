"""The rollup of one file of calls, from as few rows as the ledger allows.

It comes from the file's best summary that has the columns. Only the hours that a range's end or a bucket's start cuts
through, and files without such a summary, are read as calls.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fleetmeter_warehouse.columns import Flags, Integers, integers
from fleetmeter_warehouse.kinds import node_speed, summary_kinds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.files import FileReader
from fleetmeter_warehouse.reports.selection import Filters
from fleetmeter_warehouse.rollups import START, Summary, call_columns, roll_up, rollup_schema

# From a time up to another, in microseconds.
Span = tuple[int, int]

_FEW_VALUES = ("tenant", "node", "provider", "model", "outcome", "tags.key_value.key", "tags.key_value.value")


@dataclass(frozen=True)
class Shape:
    """What is wanted of each file."""

    keys: tuple[str, ...]
    measures: tuple[str, ...]
    filters: Filters

    @cached_property
    def summaries(self) -> list[Summary]:
        """Those that can answer it."""
        wanted = {*self.keys, *self.measures}
        stored = [] if self.filters.values else [node_speed.ROLLUP, *(kind.summarize for kind in summary_kinds())]
        return [one for one in stored if isinstance(one, Summary) and wanted <= {*one.keys, *one.measures}]


def starts_within(starts: Sequence[int], span: Span) -> tuple[int, ...]:
    """The starts of those buckets that the span touches."""
    return tuple(starts[bisect_right(starts, span[0]) - 1 : bisect_left(starts, span[1])])


@dataclass(frozen=True)
class FileRollup:
    snapshot: Snapshot
    file: DataFile
    shape: Shape
    # The time that is wanted, and the starts of the buckets that it touches.
    span: Span
    starts: tuple[int, ...]

    @property
    def whole(self) -> bool:
        return self.span[0] <= self.file.first_us and self.file.last_us < self.span[1]

    @property
    def key(self) -> Hashable:
        return self.file.name, self.shape, self.starts

    def table(self) -> pa.Table:
        """Two rows may have the same keys."""
        return pa.concat_tables(
            list(self._parts()) or [rollup_schema(self.shape.keys, self.shape.measures).empty_table()]
        )

    def _parts(self) -> Iterator[pa.Table]:
        since_us, until_us = self.span
        ragged = [self.span]
        if best := self._best_summary():
            stored, summary = best
            grain_us = summary.grain_us
            cut_grains = self._cut_grains(grain_us)
            ragged = [(max(start, since_us), min(start + grain_us, until_us)) for start in cut_grains]
            columns = [summary.start_column, *self.shape.keys, *self.shape.measures]
            rows = self.snapshot.store.read(stored, columns).rename_columns([START, *columns[1:]])
            # No cut lies within a grain that is kept, so any of the file's time in it tells its bucket.
            times_us = np.maximum(grains_us := integers(rows[START]), self.file.first_us)
            kept = (times_us >= since_us) & (times_us < until_us) & ~np.isin(grains_us, cut_grains)
            yield self._by_bucket(_only(kept, rows), times_us[kept])
        if ragged:
            with self.snapshot.store.open(self.file, _FEW_VALUES) as reader:
                found = [calls for group in reader.time_spans() for calls in self._calls_in(reader, *group, ragged)]
            if found:
                yield self._by_bucket(calls := pa.concat_tables(found), integers(calls["ended_at"]))

    def _best_summary(self) -> tuple[DataFile, Summary] | None:
        """The one that leaves the fewest rows to read: its own, and the calls in the grains that are cut."""

        def rows_to_read(found: tuple[DataFile, Summary]) -> float:
            stored, summary = found
            cut_us = len(self._cut_grains(summary.grain_us)) * summary.grain_us
            calls = self.file.rows * min(cut_us / (self.file.last_us + 1 - self.file.first_us), 1)
            return stored.rows + calls

        held = ((self.snapshot.summary(self.file, one.name), one) for one in self.shape.summaries)
        return min(((stored, one) for stored, one in held if stored), key=rows_to_read, default=None)

    def _cut_grains(self, grain_us: int) -> list[int]:
        cuts = (cut for cut in (*self.span, *self.starts[1:]) if self.file.first_us < cut <= self.file.last_us)
        return sorted({cut - cut % grain_us for cut in cuts if cut % grain_us})

    def _calls_in(
        self, reader: FileReader, group: int, first_us: int, last_us: int, spans: list[Span]
    ) -> Iterator[pa.Table]:
        """Those of one row group. The other columns are read only if some call passes."""
        if not (spans := [span for span in spans if last_us >= span[0] and first_us < span[1]]):
            return
        tested = reader.read(sorted({"ended_at", *self.shape.filters.columns}), group)
        times_us = integers(tested["ended_at"])
        kept = np.any([(times_us >= since_us) & (times_us < until_us) for since_us, until_us in spans], axis=0)
        kept &= self.shape.filters.passes(tested)
        if kept.any():
            others = sorted({*self.shape.keys, *call_columns(self.shape.measures)}.difference(tested.column_names))
            yield _only(
                kept, pa.table([*tested.columns, *reader.read(others, group).columns], tested.column_names + others)
            )

    def _by_bucket(self, rows: pa.Table, times_us: Integers) -> pa.Table:
        return roll_up(rows, bucket_of(times_us, self.starts), self.shape.keys, self.shape.measures)


def bucket_of(times_us: Integers, starts: Sequence[int]) -> Integers:
    starts_us = np.array(starts, np.int64)
    return starts_us[np.searchsorted(starts_us, times_us, "right") - 1]


def added_rollups(rollups: Sequence[pa.Table], keys: Sequence[str], measures: Sequence[str]) -> pa.Table:
    if not rollups:
        return rollup_schema(keys, measures).empty_table()
    rows = pa.concat_tables([rollup.select([START, *keys, *measures]) for rollup in rollups]).combine_chunks()
    return roll_up(rows, integers(rows[START]), keys, measures)


def _only(kept: Flags, rows: pa.Table) -> pa.Table:
    """A stretch of a sorted file is one run of rows, which needs no copy."""
    first, count = int(kept.argmax()) if len(kept) else 0, np.count_nonzero(kept)
    return rows.slice(first, count) if kept[first : first + count].all() else rows.filter(kept)
