"""A remote credential's limit in this proxy: its own AIMD cap, its share of the fleet's, and any retry-after."""

import asyncio
from collections.abc import Callable

from fleetmeter_core import aimd
from fleetmeter_core.events import Call, Throttle
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_producers.proxy.admission.queue import Limit


class Credential:
    def __init__(self, rule: AimdSettings, on_room: Callable[[], None]) -> None:
        self.cap = aimd.Cap(rule.start)
        self.limit = Limit(rule.start)
        self._rule = rule
        self._on_room = on_room
        self._pause: asyncio.TimerHandle | None = None

    def observe(self, call: Call, throttle: Throttle | None) -> None:
        if throttle is not None and aimd.is_pushback(throttle.status, out_of_money=throttle.out_of_money):
            sent_us, ended_us = map(aimd.to_microseconds, (throttle.sent_at or throttle.ended_at, throttle.ended_at))
            self.cap = aimd.after_pushback(
                self.cap, self._rule, status=throttle.status, sent_us=sent_us, ended_us=ended_us
            )
            if throttle.retry_after_ms:
                self._pause_for(min(throttle.retry_after_ms / 1000, self._rule.retry_after_max_s))
            self._set_capacity()
        elif call.outcome == "ok" and self.cap.calls_max < self._rule.cap_max:
            for _, cap in aimd.after_clean_calls(self.cap, self._rule, [aimd.to_microseconds(call.ended_at)]):
                self.cap = cap
            self._set_capacity()

    def _pause_for(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._pause is not None:
            seconds = max(seconds, self._pause.when() - loop.time())
            self._pause.cancel()
        self._pause = loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._pause = None
        self._set_capacity()
        self._on_room()

    def _set_capacity(self) -> None:
        self.limit.capacity = 0 if self._pause else self.cap.calls_max
