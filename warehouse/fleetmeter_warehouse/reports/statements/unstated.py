"""The lines that bring what was stated for a month up to the ledger, exactly and in cents.

Statements may differ in their currency's minor unit. So until a line is made, its figures in cents are held in picos.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial

from fleetmeter_core.events.chargeback import Adjustment
from fleetmeter_core.events.finance import ClosedMonth, Figures, Idle, Line, Payer, Rate, Terms
from fleetmeter_core.price_book import to_picos
from fleetmeter_core.times import EPOCH, MICROSECOND
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.adjustments import adjustments_of
from fleetmeter_warehouse.reports.statements.cents import (
    Item,
    apportion,
    apportion_by_tenant,
    by_tenant,
    cent_picos,
    in_proportion,
    nearest,
    percent_of,
)
from fleetmeter_warehouse.reports.statements.charges import METERS
from fleetmeter_warehouse.reports.statements.tally import IDLE_ITEM, LineTotals, TotalsByItem, tally
from fleetmeter_warehouse.reports.statements.terms import TermsBook, before_markup

# The figure that holds a line's markup or adjustment, for each way to treat idle cost.
ADDED: dict[Idle, str] = {"line": "added_cents", "share": "added_with_idle_cents"}

_ROUNDED = frozenset(name for name in Figures._fields if name.endswith("_cents"))
# A late call moves the last digit of its neighbours' shares. Up to these amounts, that makes no correction.
_NOISE = {"gpu_microseconds": 100, "gpu_picos": 100_000, "idle_picos": 100_000}

type FiguresByItem = Mapping[Item, dict[str, int]]


def unstated_lines(reader: Reader, month: str, book: TermsBook, places: int) -> list[Line]:
    ledger, stated, cent = tally(reader, book), _stated(reader.snapshot, month), cent_picos(places)
    items = sorted({*ledger, *stated, IDLE_ITEM}, key=_item_order)
    now, then = ({item: totals[item].figures for item in items} for totals in (ledger, stated))
    for amount in ("charges", "gpu"):
        _round(amount, sum(figures[f"{amount}_picos"] for figures in now.values()), now, then, cent)
    _round("idle", now[IDLE_ITEM]["gpu_cents"], now, then, cent)
    adjustments = adjustments_of(reader.snapshot, month, book.period)
    for idle, added in ADDED.items():
        for item, cents in _added(now, adjustments, book, idle, cent):
            ledger[item].figures[added] = cents * cent
    lines = []
    for item in sorted(ledger, key=_item_order):
        changes = ledger[item]
        if any((before := stated[item]).figures.values()) or before.metered:
            changes.add(before.figures.items(), before.metered.items(), -1)
        figures = changes.figures | {name: nearest(changes.figures[name], cent) for name in _ROUNDED}
        metered = metered_in_order(changes.metered)
        if metered or any(abs(change) > _NOISE.get(name, 0) for name, change in figures.items()):
            lines.append(Line(month, item[0], Figures._make(figures.values()), metered, item[1]))
    return lines


def metered_in_order(quantities: Mapping[Rate, int]) -> tuple[tuple[Rate, int], ...]:
    return tuple(sorted((item for item in quantities.items() if item[1]), key=lambda item: _rate_order(item[0])))


def _stated(snapshot: Snapshot, month: str) -> TotalsByItem:
    stated: TotalsByItem = defaultdict(LineTotals)
    stating = (closed for closed in snapshot.controls(ClosedMonth) if month in (closed.month, *closed.digests))
    for closing in map(snapshot.all_controls.closing, stating):
        cent = cent_picos(closing.places)
        for line in (line for line in closing.lines if line.month == month):
            figures = line.figures._asdict()
            figures |= {name: figures[name] * cent for name in _ROUNDED}
            stated[line.payer, line.terms].add(figures.items(), line.metered)
    return stated


def _round(amount: str, total_picos: int, now: FiguresByItem, then: FiguresByItem, cent: int) -> None:
    """Give the lines cents that add up to the total. One whose amount has not changed keeps those that were stated."""
    picos, cents = f"{amount}_picos", f"{amount}_cents"
    gaps = {item: gap for item in now if (gap := abs(now[item][picos] - then[item][picos]))}
    changed = [item for item, gap in gaps.items() if gap > _NOISE.get(picos, 0)] or list(gaps)
    owed = {item: now[item][picos] - then[item][cents] for item in changed or [IDLE_ITEM] * (amount == "idle")}
    added = apportion_by_tenant(nearest(total_picos - sum(it[cents] for it in then.values()), cent), owed, cent)
    for item, figures in now.items():
        figures[cents] = then[item][cents] + added.get(item, 0) * cent


def _added(
    now: FiguresByItem, adjustments: Sequence[Adjustment], book: TermsBook, idle: Idle, cent: int
) -> Iterator[tuple[Item, int]]:
    """The cents of each line's markup, and of each adjustment's lines."""
    assert book.period.until
    due = {item: picos for item, figures in now.items() if (picos := before_markup(item[1], figures, idle, "cents"))}
    markups = {item: percent_of(picos, item[1].markup_percent) for item, picos in due.items() if item[1].markup_percent}
    for lines in by_tenant(markups).values():
        for item, cents in apportion(nearest(sum(lines.values()), cent), lines, cent).items():
            due[item] += cents * cent
            yield item, cents
    owed = Counter[Item]()
    for (payer, terms), picos in due.items() if any(not it.tenant for it in adjustments) else ():
        owed[Payer(payer.tenant), Terms(cost_center=terms.cost_center)] += picos
    # If nobody owes anything, overhead stays on a line with no tenant.
    weights = +owed or {IDLE_ITEM: 1}
    for adjustment in adjustments:
        cents = nearest(to_picos(adjustment.amount), cent)
        named = partial(Terms, entry=adjustment.entry, reason=adjustment.reason)
        if adjustment.tenant:
            cost_center = book.cost_center(adjustment.tenant, book.period.until - MICROSECOND)
            yield (Payer(adjustment.tenant), named("adjustment", cost_center)), cents
        else:
            for (payer, terms), share in in_proportion(cents, weights).items():
                yield (payer, named("overhead", terms.cost_center)), share


def _item_order(item: Item) -> list[tuple[bool, object]]:
    return [(value is None, value) for value in (*item[0], *item[1])]


def _rate_order(rate: Rate) -> tuple[datetime, int, str, int, int]:
    place = METERS.index(rate.meter) if rate.meter in METERS else len(METERS)
    return rate.valid_from or EPOCH, place, rate.meter, rate.picos, -1 if rate.list_picos is None else rate.list_picos
