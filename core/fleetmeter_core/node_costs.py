"""A node's cost records from what was paid: a purchase, or the charges of a cloud bill."""

import calendar
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from fleetmeter_core.events.control import MONEY_PLACES
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.history import record_at
from fleetmeter_core.times import MICROSECOND

_LIFETIME = re.compile(r"(\d{1,3}) ?(y|yrs?|years?|m|mo|months?)")
_MONTHLY_PLACES = 6
_HOUR_US = 3_600_000_000


def lifetime_months(text: str) -> int:
    """From `3y` or `36 months`. A bare number could be either."""
    found = _LIFETIME.fullmatch(text.strip().lower())
    if not found or not int(found[1]):
        raise ValueError("lifetime must be such as 3y or 36m")
    return int(found[1]) * (12 if found[2].startswith("y") else 1)


def depreciation(price: Decimal, months: int, since: datetime, zone: ZoneInfo) -> tuple[Decimal, datetime]:
    """The monthly cost that adds up to the price over the lifetime, and when that ends."""
    start = since.astimezone(zone)
    year, month = divmod(start.year * 12 + start.month - 1 + months, 12)
    end = start.replace(year, month + 1, min(start.day, calendar.monthrange(year, month + 1)[1]))
    # A first and a last month that are paid in part need not make a whole one, as months differ in length.
    paid_months = months - _part_of_month(start) + _part_of_month(end)
    return _decimal(Fraction(price) / paid_months, _MONTHLY_PLACES), end.astimezone(UTC)


class Charge(NamedTuple):
    since: datetime
    until: datetime
    amount: Fraction


def bill_records(node: str, gpus: float, charges: Iterable[Charge], zone: ZoneInfo) -> list[dict[str, Any]]:
    """The fields of `NodeCost` records that add up to the charges, each spread evenly over its own period.

    A spot price changes by the hour. An unbroken run within one day gets its mean rate, so that records stay few.
    """
    runs: list[Charge] = []
    for piece in _pieces(charges):
        if (
            runs
            and runs[-1].until == piece.since
            and _day(runs[-1].since, zone) == _day(piece.until - MICROSECOND, zone)
        ):
            runs[-1] = Charge(runs[-1].since, piece.until, runs[-1].amount + piece.amount)
        else:
            runs.append(piece)
    records: list[dict[str, Any]] = []
    for since, until, amount in runs:
        rate = _decimal(amount * _HOUR_US / _length_us(since, until) / Fraction(str(gpus)), MONEY_PLACES)
        if records and (records[-1]["valid_until"], records[-1]["per_gpu_hour"]) == (since, rate):
            records[-1]["valid_until"] = until
        else:
            records.append(
                {"node": node, "per_gpu_hour": rate, "gpus": gpus, "valid_from": since, "valid_until": until}
            )
    return records


def overlaid(
    timeline: Sequence[NodeCost], records: Sequence[NodeCost], make: Callable[..., NodeCost]
) -> list[NodeCost]:
    """What to store so that the records alone hold from their first start to their last end, and the rest as before.

    A stored record cannot be removed, only corrected by another with its start.
    """
    first, last = records[0].valid_from, records[-1].valid_until
    assert last is not None
    starts = {record.valid_from: record for record in records}
    for old in timeline:
        if first < old.valid_from < last and old.valid_from not in starts:
            # Between two records, one that ends as it starts cancels the old one.
            holding = record_at(records, old.valid_from)
            fields = holding.decision if holding else old.decision | {"valid_until": old.valid_from}
            starts[old.valid_from] = make(**fields | {"valid_from": old.valid_from})
    if going_on := record_at(timeline, last):
        starts[last] = make(**going_on.decision | {"valid_from": last})
    return [starts[start] for start in sorted(starts)]


def _pieces(charges: Iterable[Charge]) -> Iterator[Charge]:
    """In order and without overlaps. Time that no charge covers is left out."""
    steps: dict[datetime, list[Any]] = defaultdict(lambda: [0, 0])
    for since, until, amount in charges:
        per_us = amount / _length_us(since, until)
        for time, sign in ((since, 1), (until, -1)):
            steps[time][0] += sign * per_us
            steps[time][1] += sign
    per_us, open_charges = Fraction(0), 0
    for since, until in pairwise(sorted(steps)):
        per_us, open_charges = per_us + steps[since][0], open_charges + steps[since][1]
        if open_charges:
            yield Charge(since, until, per_us * _length_us(since, until))


def _length_us(since: datetime, until: datetime) -> int:
    return (until.astimezone(UTC) - since.astimezone(UTC)) // MICROSECOND


def _day(time: datetime, zone: ZoneInfo) -> object:
    return time.astimezone(zone).date()


def _part_of_month(time: datetime) -> Fraction:
    first = time.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    following = first.replace(time.year + time.month // 12, time.month % 12 + 1)
    return Fraction(_length_us(first, time), _length_us(first, following))


def _decimal(number: Fraction, places: int) -> Decimal:
    return Decimal(f"{Decimal(round(number * 10**places)).scaleb(-places).normalize():f}")
