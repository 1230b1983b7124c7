"""A day's part of a statement's sums, which the ledger may hold as a file.

The file's name has a digest of all that its rows depend on. A report that finds none with the right digest runs the
query itself, so storing it changes only the speed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property, partial

import pyarrow as pa

from fleetmeter_warehouse.digests import repr_digest
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.schema import Kind

# Raise this when the same calls give other rows, so that the stored ones are made again.
_RULE_VERSION = 1
# A column's name has one type among all kinds, and a sum needs a wider one than what it adds up.
_SUM_PREFIX = "total_"


@dataclass(frozen=True, eq=False)
class DayQuery:
    kind: Kind
    day: date
    until: datetime
    files: Sequence[DataFile]
    # All else that the rows depend on.
    terms: object
    run: Callable[[Reader], pa.Table]

    @cached_property
    def digest(self) -> str:
        sources = _RULE_VERSION, self.kind.schema.names, self.day, self.terms, sorted(file.name for file in self.files)
        return repr_digest(sources)

    def file_in(self, snapshot: Snapshot) -> DataFile | None:
        stored = snapshot.files(self.kind.name)
        return next((file for file in stored if file.day == self.day and file.note == self.digest), None)

    def stored_rows(self, reader: Reader) -> pa.Table | None:
        if not (file := self.file_in(reader.snapshot)):
            return None
        rows = reader.database.sums.get(file, [file], partial(reader.snapshot.store.read, file))
        return rows.rename_columns(column_names(self.kind))

    def rows_to_store(self, reader: Reader) -> pa.Table:
        """In a fixed order."""
        rows = self.run(reader).select(column_names(self.kind)).rename_columns(self.kind.schema.names)
        keys = [(name, "ascending") for name in rows.column_names if not name.startswith(_SUM_PREFIX)]
        return rows.cast(self.kind.schema).sort_by(keys)


def column_names(kind: Kind) -> list[str]:
    """As its query has them."""
    return [name.removeprefix(_SUM_PREFIX) for name in kind.schema.names]


def sum_names(kind: Kind) -> list[str]:
    return [name.removeprefix(_SUM_PREFIX) for name in kind.schema.names if name.startswith(_SUM_PREFIX)]


def no_rows(kind: Kind) -> pa.Table:
    return kind.schema.empty_table().rename_columns(column_names(kind))
