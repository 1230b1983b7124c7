"""Seeded fleets' daily spend, and forecasts of their past months beside a straight line."""

from datetime import date, timedelta
from typing import NamedTuple

import numpy as np

from fleetmeter_warehouse.outlook import outlook

FIRST_DAY, DAYS = date(2025, 1, 1), 365
ASKED_ON = (5, 10, 15, 20, 25)


class Habits(NamedTuple):
    # A weekend's day over a working one, and the growth in a month. Each fleet draws its own between the two ends.
    weekend: tuple[float, float]
    growth: tuple[float, float]
    # A day's noise, and how much of it lasts into the next day.
    noise: float
    lasting: float = 0
    # The chance, each day, of a batch job that triples it, and of a lasting step of about a third up or down.
    bursts: float = 0
    steps: float = 0


HABITS = {
    "flat": Habits((1, 1), (0, 0), 0.15),
    "weekdays": Habits((0.05, 0.5), (0, 0), 0.15),
    "weekdays and growth": Habits((0.05, 0.5), (0.05, 0.4), 0.15),
    "weekdays and decline": Habits((0.05, 0.5), (-0.25, -0.05), 0.15),
    "and busy weeks": Habits((0.05, 0.5), (0.05, 0.4), 0.2, lasting=0.7),
    "and bursts and steps": Habits((0.05, 0.5), (0.05, 0.4), 0.2, lasting=0.4, bursts=0.03, steps=0.02),
}


def daily_spend(habits, fleets, seed):
    """A row for each fleet, with a year's days."""
    random = np.random.default_rng(seed)
    week = random.uniform(0.85, 1.15, (fleets, 7))
    week[:, 5:] *= random.uniform(*habits.weekend, (fleets, 1))
    days, shape = np.arange(DAYS), (fleets, DAYS)
    noise = random.normal(0, habits.noise, shape)
    for day in days[1:]:
        noise[:, day] = habits.lasting * noise[:, day - 1] + (1 - habits.lasting**2) ** 0.5 * noise[:, day]
    steps = ((random.random(shape) < habits.steps) * random.normal(0, 0.3, shape)).cumsum(axis=1)
    trend = 100 * (1 + random.uniform(*habits.growth, (fleets, 1))) ** (days / 30)
    bursts = 1 + 2 * (random.random(shape) < habits.bursts)
    return trend * week[:, (days + FIRST_DAY.weekday()) % 7] * np.exp(noise + steps) * bursts


class Score(NamedTuple):
    forecasts: int
    # Each is a mean share of what the month came to.
    error: float
    line_error: float
    width: float
    held: float


def backtest(spent, months=range(2, 13)):
    """Each forecast knows its own month so far and the month before, as the command does."""
    results = []
    for month in months:
        start, end = date(2025, month, 1), date(2025 + month // 12, month % 12 + 1, 1)
        first = max(((start - timedelta(1)).replace(day=1) - FIRST_DAY).days, 0)
        for today in (start.replace(day=day) for day in ASKED_ON):
            since, now, until = ((day - FIRST_DAY).days for day in (start, today, end))
            coming = outlook(spent[:, first:now], today, [1] * (until - now))
            so_far, rest = spent[:, since:now].sum(axis=1), spent[:, now:until].sum(axis=1)
            line = so_far / (now - since) * (until - now)
            shares = np.array([abs(coming.expected - rest), abs(line - rest), coming.high - coming.low]) / (
                so_far + rest
            )
            results.append([*shares, (coming.low <= rest) & (rest <= coming.high)])
    return Score(len(results) * len(spent), *np.mean(results, axis=(0, 2)))
