"""Telling which row is the header."""

from collections.abc import Sequence

from fleetmeter_core.text import spelling

# Titles and notes may push the header this far down.
HEADER_ROW_MAX = 50


def header_score(cells: Sequence[str], expected: frozenset[str]) -> tuple[int, int]:
    """Highest for the row that is the header, given the spellings of the names that it may hold."""
    named = {spelling(cell) for cell in cells} - {""}
    return len(named & expected), len(named)
