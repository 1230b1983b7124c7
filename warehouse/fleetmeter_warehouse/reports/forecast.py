"""What the month's calls will be due at by its end."""

from collections import defaultdict
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from math import isnan

import numpy as np
import pyarrow as pa

from fleetmeter_core.currencies import minor_places
from fleetmeter_warehouse.outlook import CONFIDENCE, outlook
from fleetmeter_warehouse.reports.daily_due import daily_due
from fleetmeter_warehouse.reports.formats import money_type
from fleetmeter_warehouse.reports.ranges import BadParameter, quoted
from fleetmeter_warehouse.reports.reader import Answer, Reader
from fleetmeter_warehouse.reports.selection import parse_list
from fleetmeter_warehouse.reports.statements.statement import month_after

GROUPS = ("tenant", "provider", "model")
AMOUNTS = ("month_before", "so_far", "forecast", "low", "high")


def forecast(reader: Reader, tenant: str | None = None, by: str = "tenant", on: str | None = None) -> Answer:
    """From this month's whole days and the last month's. With `on`, as it would have been at that day's start."""
    billing, keys = reader.snapshot.billing, parse_list("by", by, GROUPS)
    now = datetime.now(UTC).astimezone(billing.zone)
    today = now.date() if on is None else _past_day(on, now.date())
    month = f"{today:%Y-%m}"
    first, start, end = (date.fromisoformat(f"{month_after(month, step)}-01") for step in (-1, 0, 1))

    # A row for each group, and one for their total, with each day from the first to today.
    past = (today - first).days
    daily = defaultdict[tuple[str, ...] | None, list[Decimal]](lambda: [Decimal(0)] * (past + 1))
    for day, payer, amount in chain(daily_due(reader, month_after(month, -1)), daily_due(reader, month)):
        if tenant in (None, payer.tenant) and (on is None or day < today):
            # A call whose clock is fast has a later day than today.
            place = min(max((day - first).days, 0), past)
            for group in (tuple(getattr(payer, key) for key in keys), None):
                daily[group][place] += amount
    groups = [*sorted(group for group in daily if group is not None and any(daily[group])), None]

    left_today = 1.0 if on else 1 - (now - datetime.combine(today, time(), billing.zone)) / timedelta(days=1)
    history = np.array([daily[group][:past] for group in groups], float)
    coming = outlook(history, today, [left_today, *[1.0] * ((end - today).days - 1)])
    places, days_before, rows = minor_places(billing.currency), (start - first).days, []
    for group, *sums in zip(groups, coming.expected, coming.low, coming.high, strict=True):
        before, so_far = sum(daily[group][:days_before], Decimal(0)), sum(daily[group][days_before:], Decimal(0))
        ends = [None if isnan(rest) else round(so_far + Decimal(rest), places) for rest in sums]
        amounts = [round(before, places), round(so_far, places), *ends]
        rows.append(dict(zip(keys, group or (), strict=False)) | dict(zip(AMOUNTS, amounts, strict=True)))
    total = {name: None if amount is None else str(amount) for name, amount in rows.pop().items()}
    schema = pa.schema({**dict.fromkeys(keys, pa.string()), **dict.fromkeys(AMOUNTS, money_type(places))})
    extras = {"month": month, "day": today.isoformat(), "confidence": CONFIDENCE, "total": total}
    return Answer(pa.Table.from_pylist(rows, schema), extras)


def _past_day(text: str, today: date) -> date:
    try:
        day = date.fromisoformat(text)
    except ValueError:
        raise BadParameter("on", f"{quoted(text)} is not a date such as 2026-12-15.") from None
    if not date(2015, 1, 1) <= day <= today:
        raise BadParameter("on", f"{day} is not between 2015 and today.")
    return day
