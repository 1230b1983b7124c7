"""What a worker derives from stored calls: retention's sums, the split of GPU time, and days' sums and rollups."""

import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from fleetmeter_streams.day_rollups import refresh_day_rollups
from fleetmeter_streams.day_sums import DaySums
from fleetmeter_streams.forget import despite_erasures
from fleetmeter_streams.gpu_split import SplitKeeper, refresh_split
from fleetmeter_streams.retention import Retention
from fleetmeter_warehouse.ledger import Ledger

_IDLE_S = 5
# Looking for days to roll up goes through every day of the ledger.
_ROLLUPS_IDLE_S = 60


class Deriver:
    """A piece can take longer than a call may wait, so it runs in a thread, and commits as another worker would."""

    def __init__(self, ledger: Ledger, detail_months: int | None) -> None:
        self._ledger = ledger
        self._retention = None if detail_months is None else Retention(ledger, detail_months)
        self._split = SplitKeeper(ledger)
        self._day_sums = DaySums(ledger)
        self._thread = ThreadPoolExecutor(1, "derive")
        self._piece: Future[bool] | None = None
        self._due_at = self._rollups_due_at = 0.0

    def work(self, wait_s: float | None) -> bool:
        """Start a piece unless one is under way. Say whether it ended within `wait_s`, and had something to do."""
        if self._piece is None and time.monotonic() >= self._due_at:
            self._piece = self._thread.submit(despite_erasures, self._ledger, self._next_piece)
        return self._collect(wait_s)

    def finish(self) -> bool:
        """Before a stop: bring the split of a few days up to date, and say whether more may be left."""
        self._collect(None)
        return despite_erasures(self._ledger, lambda: self._drop_detail() or refresh_split(self._ledger, at_once=True))

    def catch_up(self) -> bool:
        """Store some of what a statement would otherwise work out, and say whether any was missing."""
        self._collect(None)
        return refresh_split(self._ledger, at_once=True) or self._day_sums.work(at_once=True)

    def _collect(self, wait_s: float | None) -> bool:
        piece = self._piece
        if piece is None or not wait([piece], wait_s).done:
            return False
        self._piece = None
        worked = piece.result()
        self._due_at = time.monotonic() + _IDLE_S * (not worked)
        return worked

    def _next_piece(self) -> bool:
        return self._drop_detail() or self._split.work() or self._day_sums.work() or self._roll_up_days()

    def _roll_up_days(self) -> bool:
        if time.monotonic() < self._rollups_due_at:
            return False
        worked = refresh_day_rollups(self._ledger)
        self._rollups_due_at = time.monotonic() + _ROLLUPS_IDLE_S * (not worked)
        return worked

    def _drop_detail(self) -> bool:
        return self._retention is not None and self._retention.work()
