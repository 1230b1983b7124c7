"""Counts and amounts in a sentence."""

from decimal import Decimal


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def money_text(amount: Decimal, *, signed: bool = False) -> str:
    """Cents, and further places only where they are not zero."""
    whole, _, places = f"{amount:{'+' * signed},f}".partition(".")
    return f"{whole}.{places.rstrip('0'):0<2}"
