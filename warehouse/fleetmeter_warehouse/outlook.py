"""What daily spend will come to, from what it has been.

A day's spend is a level, times its weekday's factor, plus noise. The level has a slope and may also wander. A Kalman
filter follows both under several guesses at how much they vary, and the guesses are weighed by how well each foretold
the days so far. The range is the variance of the coming days' sum under that mixture.
"""

from collections.abc import Sequence
from datetime import date, timedelta
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# The range is meant to hold this often.
CONFIDENCE = 0.9
# With fewer whole days, there is no telling how much they vary.
RANGE_DAYS_MIN = 4

# The variance of a day's change in level, and that of the slope, each as a multiple of the noise's.
_WANDERING, _SLOPE = np.array(list(product((0.0003, 0.005, 0.05, 0.4, 4.0), (0.0003, 0.004, 0.05, 3.0)))).T
# With so many days each weekday has a factor of its own. With fewer, down to a week, only weekends differ.
_OWN_FACTOR_DAYS_MIN = 21
_USUAL_DAILY_GROWTH = 0.01
_UNKNOWN_LEVEL_VARIANCE = 1e6


class Outlook(NamedTuple):
    """Each has a row for each series. The sums are of the coming days, and NaN where there are too few days to tell."""

    by_day: Floats
    expected: Floats
    low: Floats
    high: Floats

    def day_reaching(self, amount: float, series: int = 0) -> int | None:
        """On which of the coming days, counted from 0, the spend is expected to reach `amount`."""
        reached = np.flatnonzero(self.by_day[series].cumsum() >= amount)
        return int(reached[0]) if len(reached) else None


def outlook(spent: ArrayLike, today: date, coming: Sequence[float]) -> Outlook:
    """`spent` has a row for each series, with the whole days up to yesterday. Days before its first spend are ignored.

    `coming` says how much of each day from today on is to be counted: 0.25 for today at 18:00, then 1 for each.
    """
    history = np.atleast_2d(np.asarray(spent, float))
    past = history.shape[1]
    begun = np.cumsum(history != 0, axis=1) > 0
    days = begun.sum(axis=1)
    weekdays = np.array([(today + timedelta(offset)).weekday() for offset in range(-past, len(coming))], int)
    by_weekday, factor_count = _weekday_factors(history, begun, weekdays[:past])
    factors = by_weekday[:, weekdays]
    state = _Filter(len(history))
    for day in range(past):
        state.observe(history[:, day], factors[:, day], begun[:, day])

    weights = factors[:, past:] * np.asarray(coming, float)
    freedom = np.maximum(state.count - factor_count, 1)
    plausibility = state.plausibility(freedom)
    paths, variances = state.project(weights)
    by_day = np.einsum("sg,sgd->sd", plausibility, paths)
    expected = by_day.sum(axis=1)
    disagreement = (paths.sum(axis=2) - expected[:, None]) ** 2
    variance = (plausibility * (variances * state.squares / freedom[:, None] + disagreement)).sum(axis=1)
    reach = np.where(days >= RANGE_DAYS_MIN, _student_quantile(freedom) * np.sqrt(variance), np.nan)
    return Outlook(by_day, expected, np.maximum(expected - reach, 0), expected + reach)


def _weekday_factors(history: Floats, begun: NDArray[np.bool_], weekdays: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Each weekday's spend over the mean of the week around it, and how many such factors were free to fit."""
    past, days = history.shape[1], begun.sum(axis=1, keepdims=True)
    if past < 7:
        return np.ones((len(history), 7)), np.zeros(len(history))
    sums = np.pad(history.cumsum(axis=1), ((0, 0), (1, 0)))
    centred, first_day = np.arange(past) - 3, past - days
    starts = np.maximum(centred, first_day)
    starts = np.minimum(starts, past - 7)
    around = (np.take_along_axis(sums, starts + 7, 1) - np.take_along_axis(sums, starts, 1)) / 7 * begun

    def pooled(groups: NDArray[np.int64]) -> Floats:
        belongs = groups[weekdays, None] == groups
        usual = around @ belongs
        return np.asarray(np.divide(history @ belongs, usual, out=np.ones_like(usual), where=usual > 0))

    choices = [days >= _OWN_FACTOR_DAYS_MIN, days >= 7]
    factors = np.select(choices, [pooled(np.arange(7)), pooled(np.arange(7) // 5)], 1.0)
    return factors, np.select(choices, [6.0, 1.0], 0.0)[:, 0]


class _Filter:
    """Each array has a row for each series and a column for each guess. Variances are multiples of the noise's."""

    def __init__(self, series: int) -> None:
        zeros = np.zeros((series, len(_SLOPE)))
        self.level = self.slope = self.covariance = self.squares = self.log_variances = zeros
        self.level_variance, self.slope_variance = zeros + _UNKNOWN_LEVEL_VARIANCE, zeros + _SLOPE
        # The days that were foretold. A series' first day is not among them, as it only sets the level.
        self.count = np.full(series, -1)

    def observe(self, spent: Floats, factors: Floats, begun: NDArray[np.bool_]) -> None:
        # A weekday that never has any spend says nothing of the level. A quiet one says little.
        seen = (begun & (factors > 0))[:, None]
        factor = np.where(seen, factors[:, None], 1)
        error, variance = spent[:, None] / factor - self.level, self.level_variance + 1 / factor
        self.count = self.count + seen[:, 0]
        scored = seen & (self.count > 0)[:, None]
        self.squares = self.squares + scored * error**2 / variance
        self.log_variances = self.log_variances + scored * np.log(variance)
        level_gain, slope_gain = seen * self.level_variance / variance, seen * self.covariance / variance
        self.slope = self.slope + slope_gain * error
        self.slope_variance = self.slope_variance - slope_gain * self.covariance
        covariance = self.covariance * (1 - level_gain)
        self.level = self.level + level_gain * error + self.slope
        moved = 2 * covariance + self.slope_variance + _WANDERING
        self.level_variance = self.level_variance * (1 - level_gain) + moved * begun[:, None]
        self.covariance = covariance + self.slope_variance * begun[:, None]

    def plausibility(self, freedom: Floats) -> Floats:
        score = -(freedom[:, None] * np.log(self.squares + 1e-300) + self.log_variances) / 2
        # A few days can suggest any slope. One that is steep for its level needs more evidence, as does wandering.
        steepness = self.slope / (_USUAL_DAILY_GROWTH * np.abs(self.level) + 1e-12)
        score = score - 4 * np.log1p(steepness**2 / 4) - np.log1p(10 * _WANDERING) / 2
        odds = np.exp(score - score.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def project(self, weights: Floats) -> tuple[Floats, Floats]:
        """Each coming day's spend, and the variance of their sum."""
        ahead = np.arange(weights.shape[1])
        paths = np.maximum(self.level[..., None] + self.slope[..., None] * ahead, 0) * weights[:, None]
        total, leverage = weights.sum(axis=1, keepdims=True), (weights * ahead).sum(axis=1, keepdims=True)
        # A change of level on a day moves all the days from it on.
        wandering = ((total - weights.cumsum(axis=1)) ** 2).sum(axis=1, keepdims=True)
        known = total**2 * self.level_variance + 2 * total * leverage * self.covariance
        return paths, known + leverage**2 * self.slope_variance + wandering * _WANDERING + total


def _student_quantile(freedom: Floats) -> Floats:
    """By the first terms of its series in the normal quantile."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    return np.asarray(z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2))
