"""SQL over many calls, a stretch of files at a time, so that asking again reads only what has changed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.sql import scan

# Enough to keep all of DuckDB's threads at work, and to outweigh the planning of a query.
GROUP_CALLS_MIN = 1_000_000


@dataclass(frozen=True)
class FileGroup:
    files: tuple[DataFile, ...]
    # SQL for the files' calls, and for the condition that one of them is in the range.
    calls: str
    in_range: str
    # Its files are compacted and wholly in the range, so the next report is likely to meet it again.
    lasting: bool

    def fetch(self, reader: Reader, sql: str, parameters: Mapping[str, object] | None = None) -> pa.Table:
        """The SQL names its files, which never change, so it always has the same rows."""
        fetch: Callable[[], pa.Table] = partial(reader.fetch, sql, parameters)
        key = sql, *(parameters or {}).items()
        return reader.database.sums.get(key, self.files, fetch) if self.lasting else fetch()


def file_groups(snapshot: Snapshot, period: TimeRange) -> Iterator[FileGroup]:
    """Each file of the range is in one. The last has those that do not last, and is there even if it has none."""
    rest = dict.fromkeys(snapshot.files("call", period.since, period.until))
    for run in _compacted_runs(snapshot):
        if files := tuple(file for file in run if file in rest and _lies_within(file, period)):
            for file in files:
                del rest[file]
            yield FileGroup(files, scan(snapshot, "call", files), "true", lasting=True)
    yield FileGroup(tuple(rest), scan(snapshot, "call", list(rest)), period.sql(), lasting=False)


def added_up(parts: Sequence[pa.Table], summed: Sequence[str]) -> pa.Table:
    """One row for each set of values in the other columns."""
    rows = pa.concat_tables(parts)
    keys = [name for name in rows.column_names if name not in summed]
    sums = rows.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in summed])
    return sums.rename_columns({f"{name}_sum": name for name in summed})


def _compacted_runs(snapshot: Snapshot) -> Iterator[list[DataFile]]:
    """Counted from the ledger's start, so that neither a range's ends nor new calls move the cuts."""
    run, calls = [], 0
    for file in snapshot.files("call"):
        if file.compacted:
            run.append(file)
            if (calls := calls + file.rows) >= GROUP_CALLS_MIN:
                yield run
                run, calls = [], 0
    yield run


def _lies_within(file: DataFile, period: TimeRange) -> bool:
    return period.holds(from_microseconds(file.first_us)) and period.holds(from_microseconds(file.last_us))
