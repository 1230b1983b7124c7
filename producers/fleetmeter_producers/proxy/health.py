"""Whether a server should get calls. This chooses among servers, and never changes anyone's slots."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Literal

FAILURES_BEFORE_REST = 3
REST_FIRST_S = 2.0
REST_MAX_S = 30.0

State = Literal["starting", "up", "resting", "down"]


class Health:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        # Whether it answered its last check, or None until it has had one.
        self.up: bool | None = None
        # It neither answers nor refuses, so the calls that it was sent will not end by themselves.
        self.frozen = False
        self.succeeded_at = 0.0
        self._failures = 0
        self._rest: asyncio.TimerHandle | None = None
        self._rested_at = 0.0
        self._next_rest_s = REST_FIRST_S

    @property
    def state(self) -> State:
        if not self.up:
            return "starting" if self.up is None else "down"
        return "resting" if self._rest else "up"

    def note_success(self, sent_at: float) -> None:
        self.succeeded_at = monotonic()
        # A long call that began before the trouble says nothing of how the server treats new ones.
        if self._failures and sent_at > self._rested_at:
            self._failures, self._next_rest_s = 0, REST_FIRST_S
            self._end_rest()

    def note_failure(self, *, unreachable: bool) -> None:
        """After a rest one more failure is enough for another, which is twice as long."""
        self._failures += FAILURES_BEFORE_REST if unreachable else 1
        if self._failures >= FAILURES_BEFORE_REST and not self._rest:
            self._rest = asyncio.get_running_loop().call_later(self._next_rest_s, self._end_rest)
            self._rested_at, self._next_rest_s = monotonic(), min(2 * self._next_rest_s, REST_MAX_S)
            self.on_change()

    def _end_rest(self) -> None:
        if self._rest:
            self._rest.cancel()
            self._rest = None
            self.on_change()
