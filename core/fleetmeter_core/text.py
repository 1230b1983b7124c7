"""Counts, amounts and names, as people write them."""

import re
from decimal import Decimal


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def money_text(amount: Decimal, *, signed: bool = False) -> str:
    """Cents, and further places only where they are not zero."""
    whole, _, places = f"{amount:{'+' * signed},f}".partition(".")
    return f"{whole}.{places.rstrip('0'):0<2}"


def spelling(name: str) -> str:
    """What `Input Tokens`, `inputTokens` and `input_tokens` have in common."""
    return re.sub(r"[\W_]+", "", name).casefold()
