"""The real AIMD rule on a simulated clock, between busy clients and a provider with one kind of limit."""

import heapq
import random
from collections import Counter, deque
from itertools import count

from fleetmeter_core import aimd

EPOCH_US = 10**15
# A round trip that ends in a 429, and what the proxy adds to every call.
REFUSAL_S, OVERHEAD_S = 0.02, 0.003


class CallsAtOnce:
    def __init__(self, limit):
        self.limit = limit

    def wait_s(self, now, running):
        """None lets the call in. Anything else is the retry-after of its 429."""
        return None if running < self.limit else 0

    def allowed(self, seconds, call_s):
        return self.limit * seconds / call_s


class SlidingMinute:
    def __init__(self, limit, says_when=True):
        self.limit, self.says_when, self._starts = limit, says_when, deque()

    def wait_s(self, now, running):
        while self._starts and self._starts[0] + 60 <= now:
            self._starts.popleft()
        if len(self._starts) >= self.limit:
            return self.says_when * (self._starts[0] + 60 - now)
        return self._starts.append(now)

    def allowed(self, seconds, call_s):
        return self.limit * seconds / 60


class Bucket(SlidingMinute):
    """Requests a minute as OpenAI and Anthropic count them: a bucket that refills steadily."""

    def __init__(self, limit, burst_s, says_when=True):
        super().__init__(limit, says_when)
        self._level = self._size = limit * burst_s / 60
        self._at = 0

    def wait_s(self, now, running):
        self._level, self._at = min(self._size, self._level + (now - self._at) * self.limit / 60), now
        if self._level < 1:
            return self.says_when * max((1 - self._level) * 60 / self.limit, 1)
        self._level -= 1
        return None

    def allowed(self, seconds, call_s):
        return self._size + self.limit * seconds / 60


def simulate(provider, rule, *, call_s, seconds=300, clients=60, spread=0.0, lag_s=0.0, seed=0):
    """Count the statuses. In a fleet a cut holds at once, and growth takes `lag_s` to reach the proxies."""
    jitter, order, statuses = random.Random(seed), count(), Counter()
    events = [(0.0, next(order), "arrive", 0, 0.0) for _ in range(clients)]
    cap, waiting, in_flight, running, paused_until = aimd.Cap(rule.start), deque(), 0, 0, 0.0
    recent_caps = deque([(0.0, rule.start)])

    def at(time_s, what, failures=0, sent=0.0):
        heapq.heappush(events, (time_s, next(order), what, failures, sent))

    while events[0][0] < seconds:
        now, _, what, failures, sent = heapq.heappop(events)
        now_us, before = EPOCH_US + round(now * 1e6), cap.calls_max
        if what == "arrive":
            waiting.append(failures)
        elif what == "ok":
            statuses[200] += 1
            in_flight, running = in_flight - 1, running - 1
            for _, cap in aimd.after_clean_calls(cap, rule, [now_us]):  # noqa: B007, B020
                pass
            at(now, "arrive")
        elif what == "refused":
            statuses[429] += 1
            in_flight -= 1
            cap = aimd.after_pushback(cap, rule, status=429, sent_us=EPOCH_US + round(sent * 1e6), ended_us=now_us)
            at(now + 0.5 * 2**failures * jitter.uniform(0.75, 1), "arrive", (failures + 1) % 3)
        if cap.calls_max != before:
            recent_caps.append((now, cap.calls_max))
        while len(recent_caps) > 1 and recent_caps[1][0] + lag_s <= now:
            recent_caps.popleft()
        while waiting and now >= paused_until and in_flight < min(calls_max for _, calls_max in recent_caps):
            failures, in_flight = waiting.popleft(), in_flight + 1
            if (wait_s := provider.wait_s(now, running)) is None:
                running += 1
                at(now + call_s * jitter.uniform(1 - spread, 1 + spread) + OVERHEAD_S, "ok")
            else:
                at(now + REFUSAL_S, "refused", failures, now)
                if wait_s:
                    at(paused_until := now + wait_s, "resume")
    return statuses
