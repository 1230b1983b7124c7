"""What a month's calls are due at, day by day and before any rounding, for forecasts and comparisons."""

from collections import Counter, defaultdict

import pyarrow as pa

from fleetmeter_core.events.finance import Payer
from fleetmeter_core.price_book import from_picos
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.reports.buckets import bucket_starts
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.statements.cents import percent_of
from fleetmeter_warehouse.reports.statements.statement import closed_months, parse_month, terms_of
from fleetmeter_warehouse.reports.statements.tally import tally_by
from fleetmeter_warehouse.reports.statements.terms import before_markup
from fleetmeter_warehouse.schema import MONEY
from fleetmeter_warehouse.sql import floor_among

_COUNTS = ("calls", "input_tokens", "output_tokens")
_SCHEMA = pa.schema(
    [
        ("day", pa.date32()),
        *((name, pa.string()) for name in Payer._fields),
        *((name, pa.int64()) for name in _COUNTS),
        ("amount_due", MONEY),
    ]
)


def due_by_day(reader: Reader, month: str) -> pa.Table:
    """As the ledger has them now, with markups and without adjustments. A call is in the day in which it ended."""
    snapshot = reader.snapshot
    book, zone = terms_of(snapshot, parse_month(month)), snapshot.billing.zone
    idle = (closed_months(snapshot).get(month) or snapshot.billing).idle
    assert book.period.since and book.period.until
    day = floor_among("epoch_us(ended_at)", bucket_starts("day", book.period.since, book.period.until, zone))
    sums = defaultdict[tuple[int, Payer], Counter[str]](Counter)
    for ((payer, terms), (day_us,)), totals in tally_by(reader, book, [day]).items():
        if payer.tenant:
            picos = before_markup(terms, totals.figures, idle, "picos")
            counts = {name: totals.figures[name] for name in _COUNTS}
            sums[day_us, payer].update(counts, picos=picos + percent_of(picos, terms.markup_percent))
    rows = [
        {"day": from_microseconds(day_us).astimezone(zone).date(), **payer._asdict(), **figures}
        | {"amount_due": from_picos(figures["picos"])}
        for (day_us, payer), figures in sorted(sums.items())
    ]
    return pa.Table.from_pylist(rows, _SCHEMA)
