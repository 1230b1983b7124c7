"""A provider's bill beside what was metered: which names are one model, and why the two may differ."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from statistics import median
from typing import Literal, NamedTuple

from fleetmeter_core.events.chargeback import Adjustment
from fleetmeter_core.history import latest
from fleetmeter_core.quantities import undated

# The model of a bill's row that names none: a tool, or a bill that is not divided by model.
NO_MODEL = "(no model)"

Cause = Literal["unmetered", "not_billed", "no_price", "rate", "estimates", "midnight", "tools"]
CAUSES: dict[Cause, str] = {
    "unmetered": "calls that went round the proxy",
    "not_billed": "calls that this file lacks, perhaps of another account",
    "no_price": "the model has no price",
    "rate": "a wrong rate",
    "estimates": "estimated tokens",
    "midnight": "calls that the provider puts on the next or the last day",
    "tools": "items with no model, such as searches, which a metered call has in its own cost",
}
# Days whose ratios of billed to metered are this close are taken to have one wrong rate.
_RATIO_TOLERANCE = Decimal("0.01")
_ENTRY = re.compile(r"reconcile/(.+)/([^/]+)/([^/]+)")
_DAY = timedelta(days=1)


def model_key(model: str) -> str:
    """The same for `Claude Haiku 3.5` on a bill and `claude-3-5-haiku-20241022` on a call."""
    parts = re.split(r"[-_. ]+", undated(model.lower().removesuffix("-latest")))
    return "-".join(sorted(parts, key=lambda part: (True, "") if part.isdigit() else (False, part)))


class BookedDays(NamedTuple):
    """The UTC days that a booked difference is for. Its adjustment is named for them, so that it can be found again."""

    provider: str
    first: date
    last: date

    @property
    def entry(self) -> str:
        return f"reconcile/{self.provider}/{self.first}/{self.last}"


def booked_differences(adjustments: Iterable[Adjustment]) -> Iterator[tuple[BookedDays, Adjustment]]:
    """Those that stand."""
    for adjustment in latest(adjustments).values():
        if adjustment.amount and (named := _ENTRY.fullmatch(adjustment.entry)):
            # A person may give an adjustment any name.
            with suppress(ValueError):
                yield BookedDays(named[1], date.fromisoformat(named[2]), date.fromisoformat(named[3])), adjustment


class Billed(NamedTuple):
    """A day of one model on a bill. None is for what the file does not say, or what has no price."""

    amount: Decimal | None = Decimal(0)
    calls: int | None = 0
    tokens: int | None = 0
    # The most by which the provider's rounding can have moved the amount.
    rounding: Decimal = Decimal(0)


class Metered(NamedTuple):
    amount: Decimal = Decimal(0)
    calls: int = 0
    tokens: int = 0
    estimated_tokens: int = 0
    unpriced_calls: int = 0


def likely_causes(days: Mapping[date, tuple[Billed, Metered]], tolerance: Decimal) -> dict[date, Cause]:
    """For each day of one model on which the two sides differ by more than the tolerance and the bill's rounding."""
    gaps = {day: billed.amount - metered.amount for day, (billed, metered) in days.items() if billed.amount is not None}
    ratios = [billed.amount / metered.amount for billed, metered in days.values() if billed.amount and metered.amount]
    causes: dict[date, Cause] = {}
    for day, (billed, metered) in days.items():
        slack = tolerance + billed.rounding
        if billed.amount is None or (metered.unpriced_calls and abs(gaps[day]) > slack):
            causes[day] = "no_price"
        elif abs(gaps[day]) > slack:
            offset = any(abs(gaps[day] + gaps[other]) <= slack for other in (day - _DAY, day + _DAY) if other in gaps)
            causes[day] = "midnight" if offset else _cause(billed, metered, ratios)
    return causes


def _cause(billed: Billed, metered: Metered, ratios: list[Decimal]) -> Cause:
    assert billed.amount is not None
    if not metered.amount and not metered.calls:
        return "unmetered"
    if billed.calls is not None and billed.calls > metered.calls:
        return "unmetered"
    if billed.tokens == metered.tokens:
        return "rate"
    if billed.tokens is not None:
        if billed.tokens and metered.estimated_tokens:
            return "estimates"
        return "unmetered" if billed.tokens > metered.tokens else "not_billed"
    # The bill has amounts alone. A wrong rate is off by the same part each day, and stray calls are not.
    if len(ratios) > 1 and metered.amount:
        usual = median(ratios)
        if abs(billed.amount / metered.amount - usual) <= _RATIO_TOLERANCE * usual < abs(usual - 1):
            return "rate"
    if metered.estimated_tokens:
        return "estimates"
    return "unmetered" if billed.amount > metered.amount else "not_billed"
