"""A remote credential's limit in this proxy: its own AIMD cap, its share of the fleet's, and any retry-after."""

import asyncio
from collections.abc import Callable
from time import monotonic

from fleetmeter_core import aimd
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.coordination import CapShare
from fleetmeter_core.events.traffic import Call, Throttle
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_core.times import to_microseconds
from fleetmeter_producers.proxy.admission.oversize import PromptSizes
from fleetmeter_producers.proxy.admission.queue import Limit


class Credential:
    def __init__(self, rule: AimdSettings, on_room: Callable[[], None]) -> None:
        self.cap = aimd.Cap(rule.start)
        self.limit = Limit(rule.start)
        # None until a coordinator has spoken. Until then this proxy takes the credential for its own.
        self.share: CapShare | None = None
        self.prompt_sizes = PromptSizes()
        self.is_out_of_money = False
        self._fleet_calls_max = self._fleet_calls_max_before = rule.start
        self._fleet_changed_at = 0.0
        self._rule = rule
        self._on_room = on_room
        self._pause: asyncio.TimerHandle | None = None

    @property
    def is_shared(self) -> bool:
        return self.share is not None and self.share.proxies > 1

    @property
    def claim(self) -> int:
        """The most that this proxy may have in flight, pauses aside."""
        return self.share.calls_max if self.share and self.is_shared else self.cap.calls_max

    def fleet_cap_at(self, at: float) -> int | None:
        """The fleet's cap as this proxy knew it a moment ago, if other proxies share it."""
        if not self.is_shared:
            return None
        return self._fleet_calls_max if at >= self._fleet_changed_at else self._fleet_calls_max_before

    def observe(self, call: Call, throttle: Throttle | None) -> None:
        if throttle is not None and aimd.is_pushback(
            throttle.status, out_of_money=throttle.out_of_money, too_large=bool(throttle.too_large)
        ):
            sent_us, ended_us = map(to_microseconds, (throttle.sent_at or throttle.ended_at, throttle.ended_at))
            self.cap = aimd.after_pushback(
                self.cap, self._rule, status=throttle.status, sent_us=sent_us, ended_us=ended_us
            )
            if throttle.retry_after_ms:
                self._pause_for(min(throttle.retry_after_ms / 1000, self._rule.retry_after_max_s))
            self._set_capacity()
        elif throttle is not None and throttle.out_of_money:
            self.is_out_of_money = True
        elif call.outcome == "ok":
            self.is_out_of_money = False
            self.prompt_sizes.note_served(call.input_tokens or 0, monotonic())
            if self.cap.calls_max < self._rule.cap_max:
                for _, cap in aimd.after_clean_calls(self.cap, self._rule, [to_microseconds(call.ended_at)]):
                    self.cap = cap
                self._set_capacity()

    def take_share(self, share: CapShare) -> None:
        """Take up a share of the fleet's cap, and the stream's view of that cap if it is news."""
        fleet_cap = aimd.Cap(*share.cap, *self.cap[len(share.cap) :])
        if share.changed_us is not None and (self.share is None or share.changed_us != self.share.changed_us):
            # Under a shared cap, this proxy's own cuts are a stopgap: its 429s may be the work of the others' calls.
            if self.cap.cut_us > share.changed_us and share.proxies == 1:
                self.cap = self.cap._replace(calls_max=min(self.cap.calls_max, fleet_cap.calls_max))
            else:
                self.cap = aimd.within_bounds(
                    aimd.no_later_than(fleet_cap, to_microseconds(fleet_clock.now())), self._rule
                )
        if fleet_cap.calls_max != self._fleet_calls_max:
            self._fleet_calls_max_before, self._fleet_calls_max = self._fleet_calls_max, fleet_cap.calls_max
            self._fleet_changed_at = monotonic()
        self.share = share
        self._set_capacity()

    def go_alone(self) -> None:
        """With the coordinator out of reach, an equal part of the last known cap keeps every proxy working."""
        if self.share is not None:
            self.share = self.share._replace(calls_max=max(self._fleet_calls_max // self.share.proxies, 1))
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
        if self._pause:
            self.limit.capacity = 0
        elif self.share is None or not self.is_shared:
            self.limit.capacity = self.cap.calls_max
        else:
            # A cut that the stream has yet to see shrinks the share as it will shrink the whole.
            scaled = self.share.calls_max * self.cap.calls_max // self._fleet_calls_max
            self.limit.capacity = min(self.share.calls_max, max(scaled, 1))
