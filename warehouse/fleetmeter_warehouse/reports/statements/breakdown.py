"""A statement's lines, divided by further dimensions such as the user or a tag.

The statement itself is kept by tenant, model and terms alone, so neither its lines nor corrections depend on a label.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from fleetmeter_core.dimensions import COST_CENTER
from fleetmeter_core.events.finance import Closing, Figures, Idle, Line, Payer, Terms
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Filters
from fleetmeter_warehouse.reports.statements.cents import Item, apportion, cent_picos, percent_of
from fleetmeter_warehouse.reports.statements.statement import Statement, terms_of
from fleetmeter_warehouse.reports.statements.tally import Labels, LineTotals, MonthSums, tally_by_labels
from fleetmeter_warehouse.reports.statements.terms import before_markup
from fleetmeter_warehouse.reports.statements.unstated import ADDED, metered_in_order
from fleetmeter_warehouse.sql import dimension_sql

_AMOUNTS = ("charges", "gpu", "idle")
# Dividing a node's time among more parts moves the last digits of each. Up to these amounts, the parts make the line.
_NOISE = {"gpu_microseconds": 100_000, "gpu_picos": 10**8, "idle_picos": 10**8}


class Part(NamedTuple):
    """A line, or what one set of labels has of it."""

    line: Line
    labels: Mapping[str, str | None]
    # It takes back what has changed in the month since it was closed, which a later statement has as a correction.
    is_remainder: bool = False

    @property
    def dimensions(self) -> dict[str, str | None]:
        return {**self.line.payer._asdict(), COST_CENTER: self.line.terms.cost_center, **self.labels}


class Breakdown(NamedTuple):
    statement: Statement
    # The dimensions that each part has a value in.
    by: tuple[str, ...]
    parts: list[Part]
    # What chose the parts.
    filters: Filters = Filters()


def whole_lines(statement: Statement) -> Breakdown:
    return Breakdown(statement, (), [Part(line, {}) for line in statement.closing.lines])


def break_down(reader: Reader, statement: Statement, by: Sequence[str], filters: Filters) -> Breakdown:
    """Each line's parts add up to it, to the cent. A dimension that is filtered by is also grouped by."""
    closing = statement.closing
    own = (*Payer._fields, *[COST_CENTER] * bool(closing.local_calls))
    labels = tuple(name for name in dict.fromkeys((*by, *sorted(filters.columns))) if name not in own)
    # Dividing a line is slow, so those that cannot pass are left out first.
    of_lines = Filters(tuple((name, values) for name, values in filters.values if name in own))
    lines = [line for line in closing.lines if of_lines.pass_one(Part(line, {}).dimensions)]
    found = _totals_by_labels(reader, closing, labels, {line.payer.tenant for line in lines}, filters) if labels else {}
    parts: list[Part] = []
    for line in reader.until_stopped(lines):
        if line.month == closing.month and (item := (line.payer, line.terms)) in found:
            parts += _parts_of(line, labels, found[item], cent_picos(closing.places))
        else:
            parts.append(Part(line, dict.fromkeys(labels)))
    parts = [part for part in parts if filters.pass_one(part.dimensions)] if filters.columns & {*labels} else parts
    return Breakdown(statement, labels, parts, filters)


def _totals_by_labels(
    reader: Reader, closing: Closing, labels: Sequence[str], tenants: set[str | None], filters: Filters
) -> dict[Item, dict[Labels, LineTotals]]:
    """For each of the month's own lines of calls, of those tenants that may have a part which passes the filters."""
    book = terms_of(reader.snapshot, closing.month)
    sums = MonthSums.of(reader, book, [dimension_sql(name, reader.snapshot) for name in labels])
    columns = dict(zip(labels, sums.labels, strict=True))
    # A remainder has no labels and is in no sum, so a filter that lets a missing label pass rules nobody out.
    telling = Filters(tuple((columns[name], it) for name, it in filters.values if name in columns and "" not in it))
    if telling.values:
        passing = (rows["tenant"].filter(telling.passes(rows)).unique() for rows in (sums.charges, sums.shares))
        tenants = tenants.intersection(name for names in passing for name in names.to_pylist())
    own = (line for line in closing.lines if line.month == closing.month and line.payer.model)
    items = [(line.payer, line.terms) for line in own if line.payer.tenant in tenants]
    found: dict[Item, dict[Labels, LineTotals]] = {item: {} for item in items}
    # Calls whose terms have changed since the month was closed are still in the line that was stated for them.
    first_of = {item[0]: item for item in reversed(items)}
    for (item, values), totals in tally_by_labels(reader, sums.only(tenants), book).items():
        stated = item if item in found else first_of.get(item[0])
        if stated and (known := found[stated].setdefault(values, totals)) is not totals:
            known.add(totals.figures.items(), totals.metered.items())
    return found


def _parts_of(line: Line, labels: Sequence[str], found: Mapping[Labels, LineTotals], cent: int) -> Iterator[Part]:
    totals: dict[Labels | None, LineTotals] = {
        values: found[values] for values in sorted(found, key=lambda values: [(it is None, it) for it in values])
    }
    rest = LineTotals()
    rest.figures, rest.metered = line.figures._asdict(), dict(line.metered)
    for part in totals.values():
        rest.add(part.figures.items(), part.metered.items(), -1)
    differences = (abs(gap) > _NOISE.get(name, 0) for name, gap in rest.figures.items() if gap and "_cents" not in name)
    if any(differences) or any(rest.metered.values()) or not totals:
        totals[None] = rest

    def deal_out(name: str, exact: Callable[[dict[str, int]], int]) -> None:
        amounts = {values: exact(part.figures) for values, part in totals.items()}
        for values, cents in apportion(getattr(line.figures, name), amounts, cent).items():
            totals[values].figures[name] = cents

    for amount in _AMOUNTS:
        deal_out(f"{amount}_cents", itemgetter(f"{amount}_picos"))
    for idle, added in ADDED.items():
        if line.terms.markup_percent or getattr(line.figures, added):
            deal_out(added, partial(_markup_picos, line.terms, idle))
    for values, part in totals.items():
        divided = line._replace(figures=Figures._make(part.figures.values()), metered=metered_in_order(part.metered))
        yield Part(divided, dict(zip(labels, values or [None] * len(labels), strict=True)), values is None)


def _markup_picos(terms: Terms, idle: Idle, figures: Mapping[str, int]) -> int:
    return percent_of(before_markup(terms, figures, idle, "picos"), terms.markup_percent)
