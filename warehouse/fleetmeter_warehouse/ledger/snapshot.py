import time
from bisect import bisect_left
from datetime import datetime
from operator import attrgetter
from typing import cast

from fleetmeter_core.events.admission import KeyRevocation
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.price_book import PriceBook
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.columns import DAY_US
from fleetmeter_warehouse.kinds import summary_kinds
from fleetmeter_warehouse.ledger.contents import NO_FILES, Contents
from fleetmeter_warehouse.ledger.controls import Controls
from fleetmeter_warehouse.ledger.files import DataFile, FileStore


class Snapshot:
    """The ledger as one commit left it. It never changes, and its files stay readable for a day."""

    def __init__(
        self,
        version: int,
        committed_at: datetime,
        contents: Contents,
        store: FileStore,
        first_billing: Billing,
        previous: Snapshot | None,
    ) -> None:
        assert contents.metadata
        self.version, self.committed_at, self.contents, self.store = version, committed_at, contents, store
        self.metadata, self.table_id = contents.metadata, contents.metadata.id
        self._first_billing = first_billing
        self._controls: Controls | None = previous._controls if previous else None
        self._controls_checked = False
        # What a backup lacks that was put back by hand. Readers heed it before any writer has stored it again.
        self.unstored_revocations: list[KeyRevocation] = []

    def position(self, log: str) -> int | None:
        """Where reading a log goes on, or None if the ledger holds nothing from it."""
        return self.contents.positions.get(log)

    def checksum(self, log: str) -> int | None:
        """The checksum of the last record that was read from a log."""
        return self.position(checksum_name(log))

    def files(self, kind: str, since: datetime | None = None, until: datetime | None = None) -> list[DataFile]:
        """The files that may hold rows from `since` up to `until`, oldest first.

        Without a range, it is the same list from one snapshot to the next until a file of the kind comes or goes.
        """
        files = self.contents.kinds.get(kind, NO_FILES).oldest_first
        if since is not None:
            since_us = to_microseconds(since)
            files = [file for file in files if file.last_us >= since_us]
        if until is not None:
            until_us = to_microseconds(until)
            files = [file for file in files if file.first_us < until_us]
        return files

    def earlier_and_latest(self, kind: str) -> tuple[list[DataFile], list[DataFile]]:
        """The files before the last day's, and the rest. Most commits change only those, which are few at any age.

        The last day is no later than today, since a sender's clock may have dated a call ahead.
        """
        files = self.files(kind)
        last_us = min(files[-1].first_us, time.time_ns() // 1000) if files else 0
        cut = bisect_left(files, last_us - last_us % DAY_US, key=attrgetter("first_us"))
        return files[:cut], files[cut:]

    def all_files(self) -> list[DataFile]:
        return [file for files in self.contents.kinds.values() for file in files.oldest_first]

    def summary(self, calls: DataFile, kind: str) -> DataFile | None:
        """The file of this kind that sums up a file of calls, if it has one."""
        return self.contents.kinds.get(kind, NO_FILES).by_name.get(calls.name)

    def with_summaries(self, file: DataFile) -> list[DataFile]:
        return [file, *filter(None, (self.summary(file, kind.name) for kind in summary_kinds()))]

    def holds(self, file: DataFile) -> bool:
        return file.name in self.contents.kinds.get(file.kind, NO_FILES).by_name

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
                self._controls = Controls(self.store, files, self._controls)
            self._controls_checked = True
        return self._controls


def checksum_name(log: str) -> str:
    return f"{log}#mark"
