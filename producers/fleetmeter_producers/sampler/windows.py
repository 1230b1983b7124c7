"""From readings, which come often, to samples, which each sum up a window of time. No I/O."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

# Each sample costs the worker a commit, so while nothing works a window lasts this long.
IDLE_INTERVAL_S = 300
# Nothing is known of the gauges between two readings that are further apart. A counter still holds.
READING_GAP_MAX_S = 60


@dataclass(frozen=True)
class Reading:
    """One GPU or one server at one moment. A figure that it does not give is left out."""

    # The sample's fields that say what was read.
    names: Mapping[str, str]
    working: bool
    gauges: Mapping[str, float]
    counters: Mapping[str, float] = field(default_factory=dict)


# Reads all the GPUs or models of one source. Raises OSError if it is down.
Read = Callable[[], list[Reading]]


@dataclass(frozen=True)
class Window:
    """Times are seconds since 1970."""

    names: Mapping[str, str]
    start_s: float
    end_s: float
    # Of each gauge over time, and how much each counter grew.
    means: Mapping[str, float]
    increases: Mapping[str, float]


class Series:
    """The readings of one GPU or one server. Its windows follow each other without a gap, so counters add up."""

    def __init__(self, first: Reading, now_s: float) -> None:
        self._last, self._last_s = first, now_s
        # Each counter's last value, which outlasts a reading that lacks it.
        self._counters = dict(first.counters)
        self._begin()

    def _begin(self) -> None:
        self._start_s, self._working = self._last_s, False
        self._sums = defaultdict[str, float](float)
        self._seconds = defaultdict[str, float](float)
        self._increases = defaultdict[str, float](float)

    def add(self, reading: Reading, now_s: float, interval_s: float) -> Iterator[Window]:
        """Yield the windows that are now complete."""
        elapsed_s = now_s - self._last_s
        unbroken = 0 < elapsed_s <= READING_GAP_MAX_S
        # A long idle window ends where work begins, so that the work is dated well.
        if not unbroken or (reading.working and not self._working and now_s - self._start_s > interval_s):
            yield from self.close()
        if elapsed_s <= 0:
            # The clock was set back.
            self._start_s = now_s
        if unbroken:
            self._working |= reading.working
            for name, value in reading.gauges.items():
                self._sums[name] += value * elapsed_s
                self._seconds[name] += elapsed_s
        for name, value in reading.counters.items():
            # A counter that fell has begun again from 0, with its driver or its server.
            if (before := self._counters.get(name)) is not None:
                self._increases[name] += value - before if value >= before else value
        self._counters |= reading.counters
        self._last, self._last_s = reading, now_s
        # Windows end on round times, so that a whole fleet's samples share a commit and none straddles a midnight.
        length_s = interval_s if self._working else IDLE_INTERVAL_S
        if elapsed_s > READING_GAP_MAX_S or math.floor(now_s / length_s) > math.floor(self._start_s / length_s):
            yield from self.close()

    def close(self) -> Iterator[Window]:
        """Yield the window up to the last reading, if it holds anything."""
        if self._last_s > self._start_s and (self._sums or self._increases):
            means = {name: total / self._seconds[name] for name, total in self._sums.items()}
            yield Window(self._last.names, self._start_s, self._last_s, means, dict(self._increases))
        self._begin()
