"""The rule for a remote credential's cap: additive increase, multiplicative decrease.

The proxy and the stream both fold their events through these functions. Times are microseconds since 1970.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fleetmeter_core.settings.admission import AimdSettings

LONG_AGO_US = 0
# A level that fails a second time is likely the provider's limit, and is left alone for this many repeat windows.
KNOWN_LIMIT_WINDOWS = 4
# A new cap takes about this long to reach the proxies, and a 429 to come back. A cap that has failed grows by a step
# or a tenth in that time. Any faster, it would be far past the limit by the time that the provider says so.
FEEDBACK_US = 3_000_000
# A proxy that knows nothing of a cut after this long is out of touch, and its 429s count as any others.
UNHEARD_MAX_US = 30_000_000


class Cap(NamedTuple):
    calls_max: int
    clean_calls: int = 0
    last_429_us: int = LONG_AGO_US
    last_failure_us: int = LONG_AGO_US
    cut_by_429_us: int = LONG_AGO_US
    cut_by_5xx_us: int = LONG_AGO_US
    grown_us: int = LONG_AGO_US
    # The cap that the last 429 cut, or 0, and for how long after that cut it is not tried again.
    failed_cap: int = 0
    avoid_us: int = 0

    @property
    def cut_us(self) -> int:
        return max(self.cut_by_429_us, self.cut_by_5xx_us)

    @property
    def shared(self) -> tuple[int, ...]:
        """What the coordinator tells proxies. One of an earlier release can read no more, so each keeps the rest."""
        return self[:6]


def within_bounds(cap: Cap, rule: AimdSettings) -> Cap:
    """A cap that was stored under other settings, as these allow it."""
    return cap._replace(calls_max=min(max(cap.calls_max, rule.floor), rule.cap_max))


def is_pushback(status: int, *, out_of_money: bool, too_large: bool) -> bool:
    """Whether sending less would help. It does not when the account is empty, or one request is too large."""
    return not (out_of_money or too_large) and (status == 429 or 500 <= status <= 599)


def after_pushback(
    cap: Cap, rule: AimdSettings, *, status: int, sent_us: int, ended_us: int, sent_under: int | None = None
) -> Cap:
    """A call that was sent before the last cut of its kind belongs to that cut, so a burst cuts once.

    So does a 429 whose proxy had yet to hear of the cut. `sent_under` is the cap as that proxy knew it.
    """
    after = cap._replace(clean_calls=0, last_failure_us=max(cap.last_failure_us, ended_us))
    if status != 429:
        if sent_us < cap.cut_by_5xx_us:
            return after
        return after._replace(calls_max=max(rule.floor, cap.calls_max - rule.server_error_step), cut_by_5xx_us=ended_us)
    after = after._replace(last_429_us=max(cap.last_429_us, ended_us))
    level = sent_under or cap.calls_max
    if sent_us < cap.cut_by_429_us or (level > cap.calls_max and sent_us < cap.cut_by_429_us + UNHEARD_MAX_US):
        return after
    # One 429 may be a blip. Another soon after it is real pressure.
    repeated = ended_us - cap.last_429_us <= rule.repeat_window_s * 1e6
    kept_percent = rule.repeat_kept_percent if repeated else rule.kept_percent
    failed_again = cap.grown_us > cap.cut_by_429_us and abs(level - cap.failed_cap) < _margin(cap)
    return after._replace(
        calls_max=max(rule.floor, cap.calls_max * kept_percent // 100),
        cut_by_429_us=ended_us,
        # When even the floor fails, the provider is refusing everything, which says nothing about any level.
        failed_cap=level if level > rule.floor else 0,
        avoid_us=round(rule.repeat_window_s * 1e6) * (KNOWN_LIMIT_WINDOWS if failed_again else 1),
    )


def after_clean_calls(cap: Cap, rule: AimdSettings, ended_us: Sequence[int]) -> Iterator[tuple[int, Cap]]:
    """Each new state that a run of clean calls leads to, with its time. `ended_us` is sorted.

    It jumps from one increase to the next, so the work does not grow with the number of calls.
    """
    # A call that ended before the last failure is no part of the run that follows it, however late it is reported.
    counted = bisect_left(ended_us, cap.last_failure_us)
    while cap.calls_max < rule.cap_max and counted < len(ended_us):
        earning = max(
            counted + max(rule.clean_calls - cap.clean_calls, 1) - 1, bisect_left(ended_us, _may_grow_us(cap, rule))
        )
        if earning >= len(ended_us):
            count = min(cap.clean_calls + len(ended_us) - counted, rule.clean_calls)
            yield int(ended_us[-1]), cap._replace(clean_calls=count)
            return
        cap = cap._replace(calls_max=_next_level(cap, rule), clean_calls=0, grown_us=int(ended_us[earning]))
        counted = earning + 1
        yield int(ended_us[earning]), cap


def no_later_than(cap: Cap, now_us: int) -> Cap:
    """A cut that a fast clock dated in the future would swallow every failure until then."""
    times = ("last_429_us", "last_failure_us", "cut_by_429_us", "cut_by_5xx_us", "grown_us")
    return cap._replace(**{name: min(getattr(cap, name), now_us) for name in times})


def _next_level(cap: Cap, rule: AimdSettings) -> int:
    """A step stops just short of the level that failed, if it began below that."""
    safe = cap.failed_cap - _margin(cap)
    return min(cap.calls_max + rule.recovery_step, rule.cap_max, safe if cap.calls_max < safe else rule.cap_max)


def _may_grow_us(cap: Cap, rule: AimdSettings) -> int:
    rested_us = cap.cut_us + round(rule.recovery_wait_s * 1e6)
    if not cap.failed_cap:
        return rested_us
    paced_us = cap.grown_us + round(FEEDBACK_US / max(cap.calls_max // 10 / rule.recovery_step, 1))
    is_near = cap.calls_max >= cap.failed_cap - _margin(cap)
    return max(rested_us, paced_us, cap.cut_by_429_us + cap.avoid_us + 1 if is_near else LONG_AGO_US)


def _margin(cap: Cap) -> int:
    """How far the cap may have been past the provider's limit when it failed."""
    return max(cap.failed_cap // 10, 1)
