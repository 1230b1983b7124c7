"""A price, a cost or a rule under a slightly wrong name would apply to no call, and nothing would say so."""

from collections.abc import Iterable, Iterator, Sequence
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
_NODES_NAMED = 5


def near_misses(ledger: Ledger, kind: Literal["tenant", "node", "model"], names: Iterable[str]) -> Iterator[str]:
    """A warning for each name that no call has, where some have one like it. A model's is PROVIDER/MODEL."""
    columns, none_is, some_are = _KINDS[kind]
    with Reader(Database(ledger)) as reader:
        rows = totals(reader, Selection(), columns, None, ["calls"]).select(columns).to_pylist()
    known = sorted("/".join(row.values()) for row in rows)
    by_spelling = {spelling(name): name for name in known}
    unknown = sorted(set(names).difference(known))
    for name in unknown:
        if similar := by_spelling.get(spelling(name)):
            yield f"Names must match exactly: no call is {none_is} {name}, but some are {some_are} {similar}."
    # Unlike a price or a budget that matches no call, a node's cost still goes on the statement.
    if kind == "node" and known and (idle := [name for name in unknown if spelling(name) not in by_spelling]):
        yield f"No call is on {_some(idle)} yet, so that time is idle. Calls are on {_some(known)}."


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NODES_NAMED]) + f" and {len(names) - _NODES_NAMED:,} more" * (len(names) > _NODES_NAMED)
