"""A month's statement: the ledger less all that was stated, for the month and the closed ones just before it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import get_args

from fleetmeter_core.events.finance import Closing, Figures, Line, Meter, Payer, Rate
from fleetmeter_core.times import EPOCH
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange, quoted
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.cents import CENT_PICOS, apportion_cents, nearest_cent
from fleetmeter_warehouse.reports.statements.gpu_cost import IDLE
from fleetmeter_warehouse.reports.statements.tally import LineTotals, TotalsByPayer, digest, tally

_MONTH = re.compile(r"2[0-8][0-9]{2}-(0[1-9]|1[0-2])")
# A late call moves the last digit of its neighbours' shares. Up to these amounts, that makes no correction.
_NOISE = {"gpu_microseconds": 100, "gpu_picos": 100_000, "idle_picos": 100_000}


@dataclass(frozen=True)
class Statement:
    # The event that closed the month, or the one that would close it now.
    closing: Closing
    closed: bool
    # The start and the end of each month that its lines are of.
    periods: Mapping[str, TimeRange]


def statement(reader: Reader, month: str) -> Statement:
    snapshot = reader.snapshot
    closings = closed_months(snapshot)
    closing = closings.get(parse_month(month)) or _draft(reader, month)
    periods = {of: period_of(snapshot, of) for of in {line.month for line in closing.lines}}
    return Statement(closing, month in closings, periods)


def parse_month(text: str) -> str:
    if not _MONTH.fullmatch(text):
        raise BadParameter("month", f"{quoted(text)} is not a month such as 2026-12.")
    return text


def closed_months(snapshot: Snapshot) -> dict[str, Closing]:
    return {closing.month: closing for closing in reversed(snapshot.controls(Closing))}


def period_of(snapshot: Snapshot, month: str) -> TimeRange:
    """A closed month keeps its ends and its neighbours meet them, so a change of zone loses and doubles no call."""
    closings, zone = closed_months(snapshot), snapshot.billing.zone

    def start_of(month: str) -> datetime:
        if month in closings:
            return closings[month].since
        if before := closings.get(_month_after(month, -1)):
            return before.until
        return datetime.fromisoformat(f"{month}-01").replace(tzinfo=zone)

    return TimeRange(start_of(month).astimezone(UTC), start_of(_month_after(month, 1)).astimezone(UTC), zone)


def _month_after(month: str, step: int) -> str:
    return f"{datetime.fromisoformat(f'{month}-15') + timedelta(days=30 * step):%Y-%m}"


def _draft(reader: Reader, month: str) -> Closing:
    snapshot = reader.snapshot
    closings = snapshot.controls(Closing)
    lines: list[Line] = []
    digests = {}
    for of in _months_to_state(snapshot, month):
        period = period_of(snapshot, of)
        digests[of] = digest(snapshot, period)
        if digests[of] != next((closing.digests[of] for closing in reversed(closings) if of in closing.digests), None):
            stated = (line for closing in closings for line in closing.lines if line.month == of)
            lines += _unstated(of, tally(reader, period), stated)
    period, taken = period_of(snapshot, month), {closing.id for closing in closings}
    assert period.since and period.until
    return Closing(
        # Two closings drawn up at once would state the same corrections. They get the same id, so only one is stored.
        id=next(name for number in count(1) if (name := f"closing-{number}") not in taken),
        month=month,
        since=period.since,
        until=period.until,
        lines=tuple(lines),
        digests=digests,
        gpu_rule="work",
        made_at=datetime.now(UTC),
        **snapshot.billing.decision,
    )


def _months_to_state(snapshot: Snapshot, month: str) -> Iterator[str]:
    closed = closed_months(snapshot)
    yield month
    while (month := _month_after(month, -1)) in closed:
        yield month


def _unstated(month: str, ledger: TotalsByPayer, stated: Iterable[Line]) -> Iterator[Line]:
    """The lines that bring what was stated for a month up to the ledger, exactly and in cents."""
    before: TotalsByPayer = defaultdict(LineTotals)
    for line in stated:
        before[line.payer].figures.update(line.figures._asdict())
        before[line.payer].metered.update(dict(line.metered))
    payers = sorted({*ledger, *before} - {IDLE})
    now, then = ({payer: accounts[payer].figures for payer in (*payers, IDLE)} for accounts in (ledger, before))
    for amount in ("charges", "gpu"):
        _round(amount, nearest_cent(sum(figures[f"{amount}_picos"] for figures in now.values())), now, then)
    _round("idle", now[IDLE]["gpu_cents"], now, then)
    for payer in now:
        changes = {name: now[payer][name] - then[payer][name] for name in Figures._fields}
        ledger[payer].metered.subtract(before[payer].metered)
        metered = metered_in_order(ledger[payer].metered)
        if metered or any(abs(change) > _NOISE.get(name, 0) for name, change in changes.items()):
            yield Line(month, payer, Figures(**changes), metered)


def _round(
    amount: str, total_cents: int, now: Mapping[Payer, Counter[str]], then: Mapping[Payer, Counter[str]]
) -> None:
    """Give the lines cents that add up to the total. One whose amount has not changed keeps those that were stated."""
    picos, cents = f"{amount}_picos", f"{amount}_cents"
    gaps = {payer: gap for payer in now if (gap := abs(now[payer][picos] - then[payer][picos]))}
    changed = [payer for payer, gap in gaps.items() if gap > _NOISE.get(picos, 0)] or list(gaps) or [IDLE]
    owed = {payer: now[payer][picos] - then[payer][cents] * CENT_PICOS for payer in changed}
    added = apportion_cents(total_cents - sum(figures[cents] for figures in then.values()), owed)
    for payer, figures in now.items():
        figures[cents] = then[payer][cents] + added.get(payer, 0)


def metered_in_order(quantities: Mapping[Rate, int]) -> tuple[tuple[Rate, int], ...]:
    return tuple(sorted((item for item in quantities.items() if item[1]), key=lambda item: _order(item[0])))


def _order(rate: Rate) -> tuple[datetime, int, int]:
    return rate.valid_from or EPOCH, get_args(Meter).index(rate.meter), rate.picos
