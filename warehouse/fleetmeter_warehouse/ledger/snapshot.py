from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import cast

import pyarrow as pa
from deltalake import DeltaTable

from fleetmeter_core.events.admission import KeyRevocation
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.price_book import PriceBook
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.kinds import summary_kinds
from fleetmeter_warehouse.ledger.controls import Controls
from fleetmeter_warehouse.ledger.files import DataFile, FileStore, day_bounds_us
from fleetmeter_warehouse.ledger.log import log_entry

# Delta's checkpoints may round a file's time statistics down to the millisecond.
_STATISTICS_SLACK_US = 999


class Snapshot:
    """The ledger as one commit left it. It never changes, and its files stay readable for a day.

    Delta reads the list of files and each position when they are first asked for, from a log that outlasts the next
    commit by half an hour.
    """

    def __init__(self, delta: DeltaTable, store: FileStore, first_billing: Billing, previous: Snapshot | None) -> None:
        self.delta = delta
        self.store = store
        self._first_billing = first_billing
        self.version = delta.version()
        self.table_id = delta.metadata().id
        self._positions: dict[str, int | None] = {}
        self._next_positions: dict[str, int | None] = {}
        if previous and (previous.table_id, previous.version + 1) == (self.table_id, self.version):
            self._positions |= previous._next_positions
        self._controls: Controls | None = previous._controls if previous else None
        self._controls_checked = False
        # What a backup lacks that was put back by hand. Readers heed it before any writer has stored it again.
        self.unstored_revocations: list[KeyRevocation] = []

    @cached_property
    def committed_at(self) -> datetime:
        # Delta's own definition of a commit's time.
        return self.store.storage.modified_at(log_entry(self.version)) or datetime.now(UTC)

    def position(self, log: str) -> int | None:
        """Where reading a log goes on, or None if the ledger holds nothing from it."""
        if log not in self._positions:
            with self.store.storage.naming_failures():
                self._positions[log] = self.delta.transaction_version(log)
        return self._positions[log]

    def checksum(self, log: str) -> int | None:
        """The checksum of the last record that was read from a log."""
        return self.position(checksum_name(log))

    def note_next_commit(self, positions: Mapping[str, int]) -> None:
        """Spare the next snapshot from asking Delta, which reads its log again for each position."""
        self._next_positions = {**self._positions, **positions}

    def files(self, kind: str, since: datetime | None = None, until: datetime | None = None) -> list[DataFile]:
        """The files that may hold rows from `since` up to `until`, oldest first."""
        files = self._files_by_kind.get(kind, [])
        if since is not None:
            since_us = to_microseconds(since)
            files = [file for file in files if file.last_us >= since_us]
        if until is not None:
            until_us = to_microseconds(until)
            files = [file for file in files if file.first_us < until_us]
        return files

    def all_files(self) -> list[DataFile]:
        return list(self._files_by_name.values())

    def summary(self, calls: DataFile, kind: str) -> DataFile | None:
        """The file of this kind that sums up a file of calls, if it has one."""
        return self._files_by_name.get((kind, calls.name))

    def with_summaries(self, file: DataFile) -> list[DataFile]:
        return [file, *filter(None, (self.summary(file, kind.name) for kind in summary_kinds()))]

    def holds(self, file: DataFile) -> bool:
        return (file.kind, file.name) in self._files_by_name

    def controls[Control: ControlEvent](self, control_type: type[Control]) -> list[Control]:
        """The events of one type, oldest `set_at` first. It is the same list until the control files change."""
        stored = self.all_controls.of_type(control_type)
        if control_type is KeyRevocation and self.unstored_revocations:
            return [*stored, *cast(list[Control], self.unstored_revocations)]
        return stored

    @property
    def price_book(self) -> PriceBook:
        return self.all_controls.price_book

    @property
    def billing(self) -> Billing:
        stored = self.controls(Billing)
        return stored[-1] if stored else self._first_billing

    @property
    def all_controls(self) -> Controls:
        if self._controls is None or not self._controls_checked:
            files = frozenset(self.files("control"))
            if self._controls is None or self._controls.files != files:
                self._controls = Controls(self.store, files)
            self._controls_checked = True
        return self._controls

    @cached_property
    def _files_by_name(self) -> dict[tuple[str, str], DataFile]:
        return {(file.kind, file.name): file for files in self._files_by_kind.values() for file in files}

    @cached_property
    def _files_by_kind(self) -> dict[str, list[DataFile]]:
        with self.store.storage.naming_failures():
            actions = pa.table(self.delta.get_add_actions(flatten=True))
        by_kind: dict[str, list[DataFile]] = defaultdict(list)
        if not len(actions):
            return by_kind
        described = ("partition.kind", "partition.day", "path", "num_records", "size_bytes", "modification_time")
        columns = [actions[name] for name in described]
        columns += [actions[name].cast(pa.int64()) for name in ("min.ended_at", "max.ended_at")]
        for kind, day, path, rows, size, written_at_ms, first_us, last_us in zip(
            *(values.to_pylist() for values in columns), strict=True
        ):
            # The file that fences off format 1 has no day.
            if day is None:
                continue
            bounds = day_bounds_us(day) if first_us is None else (first_us, last_us + _STATISTICS_SLACK_US)
            by_kind[kind].append(DataFile(kind, day, path.rpartition("/")[2], rows, size, written_at_ms, *bounds))
        for files in by_kind.values():
            files.sort(key=lambda file: (file.first_us, file.written_at_ms, file.name))
        return by_kind


def checksum_name(log: str) -> str:
    return f"{log}#mark"
