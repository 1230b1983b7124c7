"""Telling which row is the header."""

import re
from collections.abc import Sequence

# Titles and notes may push the header this far down.
HEADER_ROW_MAX = 50


def spelling(name: str) -> str:
    """What `Input Tokens`, `inputTokens` and `input_tokens` have in common."""
    return re.sub(r"[\W_]+", "", name).casefold()


def header_score(cells: Sequence[str], expected: frozenset[str]) -> tuple[int, int]:
    """Highest for the row that is the header, given the spellings of the names that it may hold."""
    named = {spelling(cell) for cell in cells} - {""}
    return len(named & expected), len(named)
