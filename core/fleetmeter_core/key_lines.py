"""Whose budgets and limits hold for a key, so that a new key never starts them again at zero.

A key and those that it was rotated to are one line, which goes by the first one's id.
"""

from collections.abc import Iterable, Mapping

from fleetmeter_core.events.admission import Key

# By the id of each key that was rotated to, or made by a team's admin: the lines of its makers, and last its own.
KeyLines = Mapping[str, tuple[str, ...]]


def key_lines(keys: Iterable[Key]) -> dict[str, tuple[str, ...]]:
    """The keys must come oldest first."""
    lines: dict[str, tuple[str, ...]] = {}
    for key in keys:
        if key.replaces or key.made_by:
            *makers, own = lines_of(lines, key.replaces or key.id)
            makers += lines_of(lines, key.made_by)[-1:]
            lines[key.id] = (*(maker for maker in dict.fromkeys(makers) if maker != own), own)
    return lines


def lines_of(lines: KeyLines, key_id: str | None) -> tuple[str, ...]:
    return lines.get(key_id, (key_id,)) if key_id else ()
