"""A change in spend, split into volume, mix and rate."""

from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple


class Purchase(NamedTuple):
    """Of one thing in one month, such as a model's output tokens."""

    quantity: int = 0
    amount: Fraction = Fraction(0)


class Effects[Number](NamedTuple):
    # What the month before would have cost more at this month's number of tokens.
    volume: Number
    # The move to dearer or cheaper things, at the earlier month's rates: other models, more output, more cache hits.
    mix: Number
    # What this month's quantities cost more than at the earlier month's rates.
    rate: Number


def effects(purchases: Iterable[tuple[Purchase, Purchase]], volume_before: int, volume: int) -> Effects[Fraction]:
    """They add up to the change in amount. The volumes are the buyer's whole, of which these may be a part."""
    by_volume = by_quantity = change = Fraction(0)
    for before, now in purchases:
        change += now.amount - before.amount
        # A thing with no quantity before has no earlier rate, so none of its change is one of rate.
        has_rate = before.quantity and now.quantity
        by_quantity += (before.amount * now.quantity / before.quantity if has_rate else now.amount) - before.amount
        if volume_before:
            by_volume += before.amount * (volume - volume_before) / volume_before
    if not volume_before:
        by_volume = by_quantity
    return Effects(by_volume, by_quantity - by_volume, change - by_quantity)


def rounded(exact: Effects[Fraction], total: int) -> Effects[int]:
    """Whole numbers that add up to `total`. The largest takes the rounding, so that a 0 stays 0."""
    wholes = [round(effect) for effect in exact]
    wholes[max(range(len(exact)), key=lambda place: abs(exact[place]))] += total - sum(wholes)
    return Effects(*wholes)
