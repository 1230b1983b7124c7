"""The rollup of one file of calls, from as few rows as the ledger allows.

It comes from the file's best summary that has the columns. Only the hours that a range's end or a bucket's start cuts
through, and files without such a summary, are read as calls.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from fleetmeter_warehouse.columns import Flags, Integers, integers
from fleetmeter_warehouse.kinds import node_speed, summary_kinds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.files import FileReader
from fleetmeter_warehouse.reports.cache import TableCache
from fleetmeter_warehouse.reports.selection import Filters
from fleetmeter_warehouse.rollups import START, Summary, call_columns, roll_up

# From a time up to another, in microseconds.
Span = tuple[int, int]


@dataclass(frozen=True)
class Shape:
    """What is wanted of each file."""

    keys: tuple[str, ...]
    measures: tuple[str, ...]
    filters: Filters
    # The keys of the groups among which only the costliest are wanted.
    ranked_by: tuple[str, ...] = ()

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
    # The part of the file's time that is wanted, and the starts of the buckets that it touches.
    span: Span
    starts: tuple[int, ...]
    # Keeps the rows that were read for a part of the file's time.
    cache: TableCache | None = None

    @property
    def whole(self) -> bool:
        return self.span == (self.file.first_us, self.file.last_us + 1)

    def parts(self) -> Iterator[pa.Table]:
        """Rollups that add up to it."""
        since_us, until_us = self.span
        ragged = [self.span]
        if best := self._best_summary():
            stored, summary = best
            grain_us = summary.grain_us
            cut_grains = self._cut_grains(grain_us)
            ragged = [(max(start, since_us), min(start + grain_us, until_us)) for start in cut_grains]
            columns = [summary.start_column, *self.shape.keys, *self.shape.measures]
            with self.snapshot.store.open(stored) as reader:
                rows = self._read(stored, columns, reader.read).rename_columns([START, *columns[1:]])
            # No cut lies within a grain that is kept, so any of the file's time in it tells its bucket.
            times_us = np.maximum(grains_us := integers(rows[START]), self.file.first_us)
            kept = (times_us >= since_us) & (times_us < until_us) & ~np.isin(grains_us, cut_grains)
            yield self._by_bucket(_only(kept, rows), times_us[kept])
        if ragged:
            with self.snapshot.store.open(self.file) as reader:
                for group, first_us, last_us in reader.time_spans():
                    if spans := [span for span in ragged if last_us >= span[0] and first_us < span[1]]:
                        yield from self._of_row_group(reader, group, spans)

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

    def _of_row_group(self, reader: FileReader, group: int, spans: list[Span]) -> Iterator[pa.Table]:
        read = partial(reader.read, row_group=group)
        tested = self._read((self.file, group), sorted({"ended_at", *self.shape.filters.columns}), read)
        times_us = integers(tested["ended_at"])
        kept = np.any([(times_us >= since_us) & (times_us < until_us) for since_us, until_us in spans], axis=0)
        kept &= self.shape.filters.passes(tested)
        if kept.any():
            others = sorted({*self.shape.keys, *call_columns(self.shape.measures)}.difference(tested.column_names))
            rest = self._read((self.file, group), others, read)
            calls = pa.table([*tested.columns, *rest.columns], [*tested.column_names, *others])
            yield self._by_bucket(_only(kept, calls), times_us[kept])

    def _read(self, place: object, columns: list[str], read: Callable[[list[str]], pa.Table]) -> pa.Table:
        """A page's panels all end their ranges in the same rows, and will again at its next refresh."""
        if self.whole or self.cache is None:
            return read(columns)
        tables = (self.cache.get((place, name), [self.file], partial(read, [name])) for name in columns)
        return pa.table([table[0] for table in tables], columns)

    def _by_bucket(self, rows: pa.Table, times_us: Integers) -> pa.Table:
        starts_us = np.array(self.starts, np.int64)
        of_row = starts_us[np.searchsorted(starts_us, times_us, "right") - 1]
        return roll_up(rows, of_row, self.shape.keys, self.shape.measures)


def _only(kept: Flags, rows: pa.Table) -> pa.Table:
    """A stretch of a sorted file is one run of rows, which needs no copy."""
    first, count = int(kept.argmax()) if len(kept) else 0, np.count_nonzero(kept)
    return rows.slice(first, count) if kept[first : first + count].all() else rows.filter(kept)
