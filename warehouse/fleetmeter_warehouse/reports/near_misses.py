"""A price, a cost or a rule under a slightly wrong name would apply to no call, and nothing would say so."""

from collections.abc import Iterable, Iterator
from typing import Literal

from fleetmeter_core.text import spelling
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.reader import Database, Reader
from fleetmeter_warehouse.reports.selection import Selection

# The columns that make up each kind of name, and the words that bring one in, first and again.
_KINDS = {
    "tenant": (["tenant"], "of tenant", "of"),
    "node": (["node"], "on", "on"),
    "model": (["provider", "model"], "of", "of"),
}


def near_misses(ledger: Ledger, kind: Literal["tenant", "node", "model"], names: Iterable[str]) -> Iterator[str]:
    """A warning for each name that no call has, where some have one like it. A model's is PROVIDER/MODEL."""
    columns, none_is, some_are = _KINDS[kind]
    with Reader(Database(ledger)) as reader:
        rows = totals(reader, Selection(), columns, None, ["calls"]).select(columns).to_pylist()
    known = sorted("/".join(row.values()) for row in rows)
    by_spelling = {spelling(name): name for name in known}
    for name in dict.fromkeys(names):
        if name not in known and (similar := by_spelling.get(spelling(name))):
            yield f"Names must match exactly: no call is {none_is} {name}, but some are {some_are} {similar}."
