"""Counts, amounts and names, as people write them."""

import re
from decimal import ROUND_HALF_UP, Decimal, localcontext

from fleetmeter_core.currencies import minor_places


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def money_text(amount: Decimal, currency: str, *, signed: bool = False, like: Decimal = Decimal(0)) -> str:
    """In cents, or whatever the currency's minor unit is. Less than that gets two figures, so as not to read as free.

    It has as many places as `like`, if that has more: a limit that a person typed is shown whole.
    """
    usual = minor_places(currency)
    places = max(usual, len(f"{like:f}".partition(".")[2].rstrip("0")))
    if amount and amount.adjusted() < -places:
        places = 1 - amount.adjusted()
    with localcontext(rounding=ROUND_HALF_UP):
        whole, _, fraction = f"{amount:{'+' * signed}z,.{places}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0').ljust(usual, '0')}".removesuffix(".")


def spelling(name: str) -> str:
    """What `Input Tokens`, `inputTokens` and `input_tokens` have in common."""
    return re.sub(r"[\W_]+", "", name).casefold()
