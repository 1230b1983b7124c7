"""A statement's lines, divided by further dimensions such as the user or a tag.

The statement itself is kept by tenant and model alone, so its lines and its corrections do not depend on any label.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fleetmeter_core.events.finance import Figures, Line, Payer, Rate
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Filters
from fleetmeter_warehouse.reports.statements.cents import CENT_PICOS, apportion
from fleetmeter_warehouse.reports.statements.gpu_cost import IDLE, Labels
from fleetmeter_warehouse.reports.statements.statement import Statement, metered_in_order
from fleetmeter_warehouse.reports.statements.tally import LineTotals, tally_by

_AMOUNTS = ("charges", "gpu", "idle")
# Dividing a node's time among more parts moves the last digits of each. Up to these amounts, the parts make the line.
_NOISE = {"gpu_microseconds": 100_000, "gpu_picos": CENT_PICOS // 100, "idle_picos": CENT_PICOS // 100}


class Part(NamedTuple):
    """A line, or what one set of labels has of it."""

    line: Line
    labels: Mapping[str, str | None]
    # It takes back what has changed in the month since it was closed, which a later statement has as a correction.
    is_remainder: bool = False


class Breakdown(NamedTuple):
    statement: Statement
    # The dimensions that each part has a value in.
    by: tuple[str, ...]
    parts: list[Part]


def whole_lines(statement: Statement) -> Breakdown:
    return Breakdown(statement, (), [Part(line, {}) for line in statement.closing.lines])


def break_down(reader: Reader, statement: Statement, by: Sequence[str], filters: Filters) -> Breakdown:
    """Each line's parts add up to it, to the cent. A dimension that is filtered by is also grouped by."""
    labels = tuple(name for name in dict.fromkeys((*by, *sorted(filters.columns))) if name not in Payer._fields)
    month, found = statement.closing.month, defaultdict[Payer, dict[Labels, LineTotals]](dict)
    if labels and month in statement.periods:
        for (payer, values), totals in tally_by(reader, statement.periods[month], labels).items():
            found[payer][values] = totals
    parts: list[Part] = []
    for line in statement.closing.lines:
        if labels and line.month == month and line.payer != IDLE:
            parts += _parts_of(line, labels, found[line.payer])
        else:
            parts.append(Part(line, dict.fromkeys(labels)))
    passing = [part for part in parts if filters.pass_one({**part.line.payer._asdict(), **part.labels})]
    return Breakdown(statement, labels, passing)


def _parts_of(line: Line, labels: Sequence[str], found: Mapping[Labels, LineTotals]) -> Iterator[Part]:
    totals: dict[Labels | None, LineTotals] = {
        values: found[values] for values in sorted(found, key=lambda values: [(it is None, it) for it in values])
    }
    rest = LineTotals(Counter(line.figures._asdict()), Counter[Rate](dict(line.metered)))
    for part in totals.values():
        rest.figures.subtract(part.figures)
        rest.metered.subtract(part.metered)
    differences = (abs(gap) > _NOISE.get(name, 0) for name, gap in rest.figures.items() if not name.endswith("_cents"))
    if any(differences) or any(rest.metered.values()) or not totals:
        totals[None] = rest
    for amount in _AMOUNTS:
        exact = {values: part.figures[f"{amount}_picos"] for values, part in totals.items()}
        for values, cents in apportion(getattr(line.figures, f"{amount}_cents"), exact, CENT_PICOS).items():
            totals[values].figures[f"{amount}_cents"] = cents
    for values, part in totals.items():
        divided = line._replace(figures=Figures(**part.figures), metered=metered_in_order(part.metered))
        yield Part(divided, dict(zip(labels, values or [None] * len(labels), strict=True)), values is None)
