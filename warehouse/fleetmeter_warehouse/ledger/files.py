"""The ledger's Parquet files. Writing one changes nothing until a commit adds it."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.columns import DAY_US, integers
from fleetmeter_warehouse.kinds import call, summary_kinds
from fleetmeter_warehouse.ledger.storage import Storage
from fleetmeter_warehouse.schema import Kind

# Stored files have this in their names.
_COMPACTED_PREFIX = "packed"


@dataclass(frozen=True, slots=True)
class DataFile:
    kind: str
    day: date
    name: str
    rows: int
    size: int
    written_at_ms: int
    # No row's time is outside these two. For kinds without `ended_at` they are the day's ends.
    first_us: int
    last_us: int

    @property
    def path(self) -> str:
        return _path(self.kind, self.day, self.name)

    @property
    def compacted(self) -> bool:
        """Maintenance wrote it, sorted by time and with every summary, where a batch writes what it has as it comes."""
        return self.name.startswith(_COMPACTED_PREFIX)


class FileStore:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def open(self, file: DataFile) -> pq.ParquetFile:
        return pq.ParquetFile(f"{self.storage.root}/{file.path}", filesystem=self.storage.filesystem)

    def read(self, file: DataFile, columns: Sequence[str] | None = None) -> pa.Table:
        with self.open(file) as parquet:
            return parquet.read(columns, use_threads=False)

    def write(self, kind: Kind, rows: pa.Table, *, compacted: bool = False) -> list[DataFile]:
        """Write a file for each day of `rows`, and for calls also its summaries."""
        files = []
        for day, rows_of_day in _split_by_day(kind, rows):
            name = f"{_COMPACTED_PREFIX if compacted else 'batch'}-{uuid.uuid4().hex}.parquet"
            files.append(self.write_file(kind, day, name, rows_of_day))
            for summary in summary_kinds() if kind is call.KIND else ():
                if summary.summarize and (compacted or not summary.compacted_only):
                    files.append(self.write_file(summary, day, name, summary.summarize(rows_of_day)))
        return files

    def write_file(self, kind: Kind, day: date, name: str, rows: pa.Table) -> DataFile:
        path = _path(kind.name, day, name)
        with self.storage.naming_failures():
            self.storage.make_room_for(path)
            size = self._write_parquet(kind, path, rows, compacted=name.startswith(_COMPACTED_PREFIX))
            self.storage.make_durable(path)
        first_us, last_us = day_bounds_us(day)
        if "ended_at" in rows.column_names and len(rows):
            times = integers(rows["ended_at"])
            first_us, last_us = int(times.min()), int(times.max())
        return DataFile(kind.name, day, name, len(rows), size, time.time_ns() // 10**6, first_us, last_us)

    def _write_parquet(self, kind: Kind, path: str, rows: pa.Table, *, compacted: bool) -> int:
        """Return the file's size."""
        with self.storage.filesystem.open_output_stream(f"{self.storage.root}/{path}") as output:
            pq.write_table(
                rows.select(kind.schema.names).cast(kind.schema),
                output,
                row_group_size=kind.rows_per_group,
                # A loose file is soon replaced, and its ids and times hardly compress.
                compression="zstd" if compacted else "none",
                use_dictionary=kind.dictionary_columns is None or list(kind.dictionary_columns),
                write_statistics=[kind.time_column] if kind.time_column else False,
                write_batch_size=8192,
                store_schema=False,
            )
            return int(output.tell())


def _path(kind: str, day: date, name: str) -> str:
    return f"kind={kind}/day={day}/{name}"


def by_day(files: Iterable[DataFile]) -> dict[date, list[DataFile]]:
    days: dict[date, list[DataFile]] = {}
    for file in files:
        days.setdefault(file.day, []).append(file)
    return days


def day_bounds_us(day: date) -> tuple[int, int]:
    first_us = (day - date(1970, 1, 1)).days * DAY_US
    return first_us, first_us + DAY_US - 1


def _split_by_day(kind: Kind, rows: pa.Table) -> Iterator[tuple[date, pa.Table]]:
    days = integers(rows[kind.time_column]) // DAY_US if kind.time_column else np.zeros(len(rows), np.int64)
    if np.any(days[1:] < days[:-1]):
        order = np.argsort(days, kind="stable")
        rows, days = rows.take(order), days[order]
    starts = np.flatnonzero(np.diff(days, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        yield from_microseconds(int(days[start]) * DAY_US).date(), rows.slice(start, end - start)
