"""The ledger's Parquet files. Writing one changes nothing until a commit adds it."""

import contextlib
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fleetmeter_core.dimensions import tag_name
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.columns import DAY_US, duration_microseconds, flags, integers
from fleetmeter_warehouse.kinds import all_kinds, schema_id
from fleetmeter_warehouse.ledger.storage import Storage
from fleetmeter_warehouse.schema import TIME, Kind

# Stored files have this in their names.
_COMPACTED_PREFIX = "packed"
# With fewer rows, setting up the dictionaries costs more than they save.
_DICTIONARY_ROWS_MIN = 50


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

    @property
    def note(self) -> str:
        """What its writer put in its name, to be known without opening it. Files of format 1 have none."""
        return "".join(self.name.partition(".")[0].split("-")[2:])

    @property
    def schema_id(self) -> str:
        """Files of one kind have the same columns if this is the same. It is empty for those of format 1."""
        return self.name.removesuffix(".parquet").partition(".")[2]


class FileReader:
    """One open file. A column that it was written without reads as null, and `tag.NAME` reads as that tag."""

    def __init__(self, file: DataFile, parquet: pq.ParquetFile) -> None:
        self._kind, self._parquet = all_kinds()[file.kind], parquet
        self.columns: list[str] = parquet.schema_arrow.names

    def read(self, columns: Sequence[str], row_group: int | None = None) -> pa.Table:
        sources = {name: "tags" if tag_name(name) else name for name in columns}
        stored = [name for name in dict.fromkeys(sources.values()) if name in self.columns]
        if row_group is None:
            rows = self._parquet.read(stored, use_threads=False)
        else:
            rows = self._parquet.read_row_group(row_group, stored, use_threads=False)
        if stored == list(columns):
            return rows

        def column(name: str) -> pa.ChunkedArray | pa.Array:
            source, tag = sources[name], tag_name(name)
            values = rows[source] if source in stored else pa.nulls(len(rows), self._kind.schema.field(source).type)
            return _tag_values(values, tag) if tag else values

        return pa.table({name: column(name) for name in columns})

    def time_spans(self) -> Iterator[tuple[int, int, int]]:
        """Each row group's number, and its first and last time in microseconds."""
        metadata = self._parquet.metadata
        # A map takes two of Parquet's columns, so the place among those is not the place among Arrow's.
        place = self._parquet.schema.names.index(self._kind.time_column)
        for number in range(metadata.num_row_groups):
            span = metadata.row_group(number).column(place).statistics
            yield number, span.min_raw, span.max_raw

    def groups_with(self, wanted: Mapping[str, Sequence[str]]) -> list[int]:
        """The row groups that may have one of the wanted texts in each of those columns."""
        metadata, names = self._parquet.metadata, self._parquet.schema.names

        def may_have(number: int, name: str) -> bool:
            span = metadata.row_group(number).column(names.index(name)).statistics
            return not (span and span.has_min_max) or any(span.min <= text <= span.max for text in wanted[name])

        known = [name for name in self._kind.sort_columns if name in wanted]
        return [number for number in range(metadata.num_row_groups) if all(may_have(number, name) for name in known)]


def _tag_values(tags: pa.ChunkedArray | pa.Array, name: str) -> pa.ChunkedArray | pa.Array:
    """Arrow's own `map_lookup` takes five times as long."""
    if isinstance(tags, pa.ChunkedArray):
        return pa.chunked_array([_tag_values(chunk, name) for chunk in tags.chunks], tags.type.item_type)
    entries = np.flatnonzero(flags(pc.is_in(tags.keys, pa.array([name]))))
    of_row = np.full(len(tags), -1)
    of_row[np.searchsorted(integers(tags.offsets), entries, "right") - 1] = entries
    return tags.items.take(pa.array(of_row, mask=of_row < 0))


class FileStore:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._columns_by_schema: dict[tuple[str, str], list[str]] = {}

    @contextlib.contextmanager
    def open(self, file: DataFile, encoded: Sequence[str] = ()) -> Iterator[FileReader]:
        """The `encoded` columns come as dictionaries, which is quicker if they have few values. Read by row group."""
        stored = [name for name in encoded if name.partition(".")[0] in self.columns_of(file)]
        path = f"{self.storage.root}/{file.path}"
        with pq.ParquetFile(path, filesystem=self.storage.filesystem, read_dictionary=stored or None) as parquet:
            yield FileReader(file, parquet)

    def read(self, file: DataFile, columns: Sequence[str] | None = None) -> pa.Table:
        """Without `columns`, all of its kind's, in order to check the file or to write it again."""
        with self.open(file) as reader:
            if columns is None:
                columns = all_kinds()[file.kind].schema.names
                if unknown := [name for name in reader.columns if name not in columns]:
                    raise FleetmeterError(
                        f"A newer Fleetmeter wrote {file.path}, and this one would lose its column {unknown[0]}. "
                        "Upgrade this one."
                    )
            return reader.read(columns)

    def columns_of(self, file: DataFile) -> list[str]:
        """Those that the file was written with."""
        key = file.kind, file.schema_id
        if key not in self._columns_by_schema:
            with self.open(file) as reader:
                self._columns_by_schema[key] = reader.columns
        return self._columns_by_schema[key]

    def write(self, kind: Kind, rows: pa.Table, *, compacted: bool = False) -> list[DataFile]:
        """Write a file for each day of `rows`."""
        return [
            self.write_file(kind, day, new_name(compacted=compacted), part) for day, part in split_by_day(kind, rows)
        ]

    def write_file(self, kind: Kind, day: date, name: str, rows: pa.Table, rows_per_group: int = 0) -> DataFile:
        path = _path(kind.name, day, name)
        with self.storage.naming_failures():
            self.storage.make_room_for(path)
            size = self._write_parquet(kind, path, rows, rows_per_group, compacted=name.startswith(_COMPACTED_PREFIX))
            self.storage.make_durable(path)
        first_us, last_us = day_bounds_us(day)
        if "ended_at" in rows.column_names and len(rows):
            times = integers(rows["ended_at"])
            first_us, last_us = int(times.min()), int(times.max())
        return DataFile(kind.name, day, name, len(rows), size, time.time_ns() // 10**6, first_us, last_us)

    def copy(self, file: DataFile, name: str) -> DataFile:
        """The same rows under a new name. A name stands for its columns, so a file with others is written anew."""
        copy = replace(file, name=name, written_at_ms=time.time_ns() // 10**6)
        if copy.schema_id != file.schema_id:
            return self.write_file(all_kinds()[file.kind], file.day, name, self.read(file))
        self.storage.write(copy.path, self.storage.read(file.path))
        return copy

    def discard(self, files: Iterable[DataFile]) -> None:
        """Delete files that were never committed."""
        with self.storage.naming_failures():
            for file in files:
                self.storage.delete(file.path)

    def _write_parquet(self, kind: Kind, path: str, rows: pa.Table, rows_per_group: int, *, compacted: bool) -> int:
        """Return the file's size."""
        if not rows.schema.equals(kind.schema):
            rows = rows.select(kind.schema.names)
            rows = rows if rows.schema.equals(kind.schema) else rows.cast(kind.schema)
        # Parquet writes each column in several small pieces.
        with self.storage.filesystem.open_output_stream(f"{self.storage.root}/{path}", buffer_size=2**16) as output:
            pq.write_table(
                rows,
                output,
                row_group_size=rows_per_group or kind.rows_per_group,
                write_statistics=[kind.time_column, *kind.sort_columns] if kind.time_column else False,
                write_batch_size=8192,
                store_schema=False,
                **_encodings(kind, compacted=compacted, is_tiny=len(rows) < _DICTIONARY_ROWS_MIN),
            )
            return int(output.tell())


@cache
def _encodings(kind: Kind, *, compacted: bool, is_tiny: bool) -> dict[str, object]:
    # A loose file is soon replaced, and its ids and times hardly compress.
    compression = "zstd" if compacted else "none"
    if is_tiny or kind.dictionary_columns is None:
        return {"compression": compression, "use_dictionary": not is_tiny}
    # As differences, times and counts come out as small as zstd alone makes them, in a third of the time.
    numbers = {field.name for field in kind.schema if field.type in (TIME, pa.int64())} - {*kind.dictionary_columns}
    return {
        "compression": compression,
        "use_dictionary": list(kind.dictionary_columns),
        "column_encoding": dict.fromkeys(numbers if compacted else (), "DELTA_BINARY_PACKED"),
    }


def new_name(*, compacted: bool, note: str = "") -> str:
    words = _COMPACTED_PREFIX if compacted else "batch", uuid.uuid4().hex, note
    return f"{'-'.join(filter(None, words))}.{schema_id()}.parquet"


def longest_call_s(calls: pa.Table) -> int:
    """The note of a file of calls. It tells how long before their ends they may have been running."""
    return -(-int(duration_microseconds(calls).max(initial=0)) // 1_000_000)


def longest_call_us(store: FileStore, file: DataFile) -> int:
    return (int(file.note) if file.note else _read_longest_call_s(store, file)) * 1_000_000


@lru_cache(maxsize=16_384)
def _read_longest_call_s(store: FileStore, file: DataFile) -> int:
    """A file of format 1 does not have it in its name."""
    return longest_call_s(store.read(file, ["sent_at", "ended_at"]))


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


def split_by_day(kind: Kind, rows: pa.Table) -> Iterator[tuple[date, pa.Table]]:
    days = integers(rows[kind.time_column]) // DAY_US if kind.time_column else np.zeros(len(rows), np.int64)
    if np.any(days[1:] < days[:-1]):
        order = np.argsort(days, kind="stable")
        rows, days = rows.take(order), days[order]
    starts = np.flatnonzero(np.diff(days, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        yield from_microseconds(int(days[start]) * DAY_US).date(), rows.slice(start, end - start)
