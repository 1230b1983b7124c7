"""The fleet's time, by which calls are dated, and a measure of how long something has been silent.

A proxy learns the time from the coordinator, and from then on adds what has elapsed. So it does not matter how wrong
its machine's clock is, or when that jumps. A process that has learned nothing goes by its machine's clock.
"""

import time
from datetime import UTC, datetime, timedelta

# An error below this is left alone, so that a network's jitter does not move the time back and forth.
TOLERANCE_S = 0.1
# An offset above this is logged.
LARGE_OFFSET_S = 2.0
# A process or a loop that has been silent for this long has died or stalled.
STALLED_AFTER_S = 10.0

# Unlike Linux's monotonic clock, this one goes on while the machine is suspended.
_STEADY_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def steady_s() -> float:
    """Seconds from an arbitrary start, which no setting of the clock changes."""
    return time.clock_gettime(_STEADY_CLOCK)


class FleetClock:
    def __init__(self) -> None:
        # The fleet's time less `steady_s`, once it is known.
        self._origin_s: float | None = None

    def seconds(self) -> float:
        """Since 1970."""
        return time.time() if self._origin_s is None else steady_s() + self._origin_s

    def now(self) -> datetime:
        return datetime.fromtimestamp(self.seconds(), UTC)

    @property
    def is_learned(self) -> bool:
        return self._origin_s is not None

    @property
    def offset_s(self) -> float:
        """How far this machine's clock is ahead of the fleet's."""
        return time.time() - self.seconds()

    def learn(self, fleet_s: float, *, round_trip_s: float = 0) -> None:
        """Take in that the fleet's time was `fleet_s` at some moment in the last `round_trip_s`."""
        believed_s = self.seconds()
        if not fleet_s - TOLERANCE_S <= believed_s <= fleet_s + round_trip_s + TOLERANCE_S:
            self._origin_s = fleet_s + round_trip_s / 2 - steady_s()
        elif self._origin_s is None:
            self._origin_s = believed_s - steady_s()


class OffsetNews:
    """Says when a clock's offset has changed by much since it last said so."""

    def __init__(self) -> None:
        self._told_s = 0.0

    def of(self, offset_s: float) -> str | None:
        """The rest of a sentence about the clock."""
        if abs(offset_s - self._told_s) <= LARGE_OFFSET_S:
            return None
        self._told_s = offset_s
        if abs(offset_s) <= LARGE_OFFSET_S:
            return "agrees with the fleet's again."
        side = "ahead of" if offset_s > 0 else "behind"
        return f"is {timedelta(seconds=round(abs(offset_s)))} {side} the fleet's. Calls are dated by the fleet's."


class Pulse:
    """A loop beats it each time round, so that another thread can tell that it has stalled."""

    def __init__(self) -> None:
        self.beat()

    def beat(self) -> None:
        self._beat_at_s = time.monotonic()

    @property
    def has_stalled(self) -> bool:
        return time.monotonic() - self._beat_at_s > STALLED_AFTER_S


fleet_clock = FleetClock()
