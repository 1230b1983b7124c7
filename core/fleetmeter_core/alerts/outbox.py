"""The notices that one receiver has yet to take."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import msgspec

from fleetmeter_core.alerts.tracker import Notice

WAITING_MAX = 5_000
KEPT_FOR = timedelta(days=3)
PAUSE_MAX_S = 60
RETRY_AFTER_MAX_S = 3_600


class DeliveryFailure(msgspec.Struct, frozen=True):
    # It is logged and shown, so it has no part of the URL or of the answer's body.
    text: str
    retry_after_s: float = 0
    # Whether the receiver objects to this message, and so may take others.
    is_about_message: bool = False


class Outbox(msgspec.Struct):
    waiting: list[Notice] = []
    delivered_at: datetime | None = None
    failure: str | None = None
    failures_in_a_row: int = 0
    retry_at: datetime | None = None

    def drop_stale(self, now: datetime) -> int:
        """Return how many were dropped."""
        count = len(self.waiting)
        self.waiting = [notice for notice in self.waiting if now - notice.at <= KEPT_FOR][-WAITING_MAX:]
        return count - len(self.waiting)

    def is_due(self, now: datetime) -> bool:
        return bool(self.waiting) and now >= (self.retry_at or now)

    def record(self, sent: Sequence[Notice], failure: DeliveryFailure | None, now: datetime) -> None:
        if failure is None:
            taken = {notice.id for notice in sent}
            self.waiting = [notice for notice in self.waiting if notice.id not in taken]
            self.delivered_at, self.failure, self.failures_in_a_row, self.retry_at = now, None, 0, None
            return
        pause_s = max(min(2**self.failures_in_a_row, PAUSE_MAX_S), min(failure.retry_after_s, RETRY_AFTER_MAX_S))
        self.failure, self.failures_in_a_row = failure.text, self.failures_in_a_row + 1
        self.retry_at = now + timedelta(seconds=pause_s)
        if failure.is_about_message:
            # It must not hold up other alerts. Its alert's end goes behind with it, so the two stay in order.
            refused = {notice.alert.id for notice in sent}
            self.waiting.sort(key=lambda notice: notice.alert.id in refused)
