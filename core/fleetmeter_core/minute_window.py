"""What was used in the last 60 seconds. Times are seconds on any clock that does not go back."""

from bisect import insort
from math import inf

WINDOW_S = 60
TICKS_PER_S = 10
# A count that a server got absurdly wrong shuts a tenant out for this many minutes at most.
DEBT_MINUTES_MAX = 60

_WINDOW_TICKS = WINDOW_S * TICKS_PER_S


class MinuteWindow:
    """Amounts by the tenth of a second, so that its size does not grow with the traffic.

    A reply's length is known only afterwards, so a minute can pass its limit. The excess is a debt, which takes the
    room that later minutes would have had.
    """

    __slots__ = ("_amounts", "_debt", "_ticks", "_total", "limit")

    def __init__(self) -> None:
        self.limit: float = inf
        self._amounts: dict[int, int] = {}
        # The keys of `_amounts`, in order.
        self._ticks: list[int] = []
        self._total = self._debt = 0

    def used(self, now: float) -> int:
        while self._ticks and (freed_at := self._ticks[0] + _WINDOW_TICKS) <= now * TICKS_PER_S:
            self._total -= self._amounts.pop(self._ticks.pop(0))
            self._pay_debt(freed_at)
        self._pay_debt(int(now * TICKS_PER_S))
        return self._total + self._debt

    def add(self, amount: int, at: float, now: float) -> None:
        """Count an amount from `at` on, or from now if that minute is over. A negative one corrects what `at` has."""
        self.used(now)
        tick = int(at * TICKS_PER_S)
        if amount >= 0:
            self._debt = int(min(self._debt + amount, self.limit * DEBT_MINUTES_MAX))
            self._pay_debt(tick if tick + _WINDOW_TICKS > now * TICKS_PER_S else int(now * TICKS_PER_S))
        elif tick in self._amounts:
            forgiven = min(-amount, self._debt)
            self._debt -= forgiven
            self._put(tick, max(amount + forgiven, -self._amounts[tick]))

    def wait_s(self, level: float, now: float) -> float:
        """How long it takes, with nothing added, until no more than `level` is used."""
        excess = self.used(now) - level
        if excess <= 0:
            return 0
        # Under a debt, each amount is replaced by as much again when its minute is over.
        minutes = -(-excess // self._total) - 1
        excess -= minutes * self._total
        for tick in self._ticks:
            if (excess := excess - self._amounts[tick]) <= 0:
                break
        return tick / TICKS_PER_S + (minutes + 1) * WINDOW_S - now

    def _pay_debt(self, tick: int) -> None:
        if self._debt and (paid := int(min(self._debt, self.limit - self._total))) > 0:
            self._debt -= paid
            self._put(tick, paid)

    def _put(self, tick: int, amount: int) -> None:
        if tick not in self._amounts:
            insort(self._ticks, tick)
        self._amounts[tick] = self._amounts.get(tick, 0) + amount
        self._total += amount
