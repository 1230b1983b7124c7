"""What the ledger gives the rules for alerts. It is asked every few seconds, so past days are worked out once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from datetime import UTC, datetime, time, timedelta
from itertools import groupby
from typing import Any

import numpy as np

from fleetmeter_core.alerts import money_rules
from fleetmeter_core.alerts.alert import Symptom
from fleetmeter_core.alerts.fleet_rules import Judgement
from fleetmeter_core.alerts.money_rules import BudgetUse, ComingSpend
from fleetmeter_core.budgets import Account, account_of
from fleetmeter_core.times import EPOCH
from fleetmeter_warehouse.outlook import outlook
from fleetmeter_warehouse.reports.capacity.diagnosis import diagnosis
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Filters, Selection
from fleetmeter_warehouse.summed import summed_until

VERDICT_SPAN = timedelta(hours=1)
FORECAST_HISTORY_DAYS = 35
# Verdicts stand for a while, unless a call fails, the hour's calls double, or both this many and this share are new.
NEW_CALLS, NEW_CALLS_SHARE = 100, 0.05
VERDICTS_KEPT = timedelta(minutes=3)

_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)


class _Kept[Result]:
    """The last result about a past range, until the range, its files or the arguments change."""

    def __init__(self, work: Callable[..., Result]) -> None:
        self._work = work
        self._last: tuple[object, Result] | None = None

    def __call__(self, reader: Reader, since: datetime, until: datetime, *arguments: object) -> Result:
        key = since, until, arguments, reader.snapshot.files("call", since, until)
        if self._last is None or self._last[0] != key:
            self._last = key, self._work(reader, since, until, *arguments)
        return self._last[1]


class SpendHistory:
    def __init__(self) -> None:
        self._daily, self._usual = _Kept(_daily_spend), _Kept(_usual_spend)

    def forecasts(self, reader: Reader, uses: Sequence[BudgetUse], now: datetime) -> list[Symptom]:
        billing = reader.snapshot.billing
        today = now.astimezone(billing.zone).date()
        midnight = datetime.combine(today, time(), billing.zone)

        def horizon(use: BudgetUse) -> int:
            return money_rules.forecast_days(use, today, billing)

        wanted = sorted((use for use in uses if horizon(use) > 0), key=horizon)
        accounts = {account_of(use.budget) for use in wanted}
        daily = self._daily(reader, midnight - FORECAST_HISTORY_DAYS * _DAY, midnight, accounts)
        symptoms: list[Symptom] = []
        for days, group in groupby((use for use in wanted if account_of(use.budget) in daily), horizon):
            alike = list(group)
            weights = [max(1 - (now - midnight) / _DAY, 0), *[1.0] * (days - 1)]
            ahead = outlook([daily[account_of(use.budget)] for use in alike], today, weights)
            for series, use in enumerate(alike):
                day = ahead.day_reaching(float(use.budget.limit - use.spent), series)
                coming = ComingSpend(ahead.expected[series], ahead.low[series], day)
                symptoms += money_rules.forecast_symptoms(use, coming, today, billing)
        return symptoms

    def spikes(self, reader: Reader, now: datetime) -> list[Symptom]:
        """Windows begin on the hour, so the stored hourly sums answer for them."""
        start = now.astimezone(UTC).replace(minute=0, second=0, microsecond=0) - 23 * _HOUR
        usual = self._usual(reader, start - money_rules.USUAL_DAYS * _DAY, start)
        if not any(usual.values()):
            return []
        return [
            symptom
            for tenant, hourly in _hourly_spend(reader, start, now, 24)
            if (typical := usual.get(tenant))
            for symptom in money_rules.spike_symptoms(tenant, hourly, typical, reader.snapshot.billing)
        ]


def unpriced(reader: Reader, now: datetime) -> list[Symptom]:
    """Failed calls are left out, or each mistyped name of a model would be an alert."""
    since = datetime.combine(now.astimezone(UTC).date(), time(), UTC) - money_rules.UNPRICED_DAYS * _DAY
    calls = Counter[tuple[str, str]]()
    for row in _outcomes(reader, TimeRange(since, now)):
        calls[row["provider"], row["model"]] += row["unpriced_calls"] * (row["outcome"] != "error")
    return [symptom for name, count in calls.items() for symptom in money_rules.unpriced_symptoms(*name, count)]


class Verdicts:
    """A diagnosis is by far the dearest check, so it is not repeated on nearly the same calls."""

    def __init__(self) -> None:
        self._judged_at, self._judgements = EPOCH, list[Judgement]()
        # Of the calls from an hour before that time, then.
        self._calls = self._failed = 0

    def judgements(self, reader: Reader, now: datetime) -> list[Judgement]:
        if timedelta() <= now - self._judged_at < VERDICTS_KEPT:
            calls, failed = _call_counts(reader, TimeRange(self._judged_at - VERDICT_SPAN, now))
            enough = min(self._calls, max(NEW_CALLS, NEW_CALLS_SHARE * self._calls))
            if failed == self._failed and abs(calls - self._calls) < enough:
                return self._judgements
        period = TimeRange(now - VERDICT_SPAN, now)
        places = totals(reader, Selection(period), ["locality"], None, ["calls"])["locality"].to_pylist()
        rows = diagnosis(reader, period).select(Judgement._fields).to_pylist() if set(places) - {"remote"} else []
        self._calls, self._failed = _call_counts(reader, period)
        self._judged_at, self._judgements = now, [Judgement(**row) for row in rows]
        return self._judgements


def _outcomes(reader: Reader, period: TimeRange) -> list[dict[str, Any]]:
    """Two checks ask the same of each file, so that it is read once."""
    by, measures = ["provider", "model", "outcome"], ["calls", "unpriced_calls"]
    return list(totals(reader, Selection(period), by, None, measures).to_pylist())


def _call_counts(reader: Reader, period: TimeRange) -> tuple[int, int]:
    """All, and those that failed."""
    rows = _outcomes(reader, period)
    return sum(row["calls"] for row in rows), sum(row["calls"] for row in rows if row["outcome"] == "error")


def _usual_spend(reader: Reader, since: datetime, until: datetime) -> dict[str, list[float] | None]:
    hours = _hourly_spend(reader, since, until, 24 * money_rules.USUAL_DAYS)
    return {tenant: money_rules.usual_spend(hourly) for tenant, hourly in hours}


def _hourly_spend(reader: Reader, since: datetime, until: datetime, hours: int) -> Iterator[tuple[str, list[float]]]:
    # A day that retention has summed up has no hours.
    if (known_since := max(since, summed_until(reader.snapshot))) >= until:
        return iter(())
    rows = totals(reader, Selection(TimeRange(known_since, until)), ["tenant"], "hour", ["cost"])
    tenants = rows["tenant"].combine_chunks().dictionary_encode()
    hour = (rows["bucket"].to_numpy() - np.datetime64(since.replace(tzinfo=None))) // np.timedelta64(1, "h")
    spend = np.zeros((len(tenants.dictionary), hours))
    spend[tenants.indices.to_numpy(), hour] = rows["cost"].cast("float64").to_numpy()
    return zip(tenants.dictionary.to_pylist(), spend.tolist(), strict=True)


def _daily_spend(
    reader: Reader, since: datetime, until: datetime, accounts: Set[Account]
) -> dict[Account, list[float]]:
    """Of those accounts that have calls in the range."""
    zone = reader.snapshot.billing.zone
    daily = defaultdict[Account, list[float]](lambda: [0.0] * FORECAST_HISTORY_DAYS)
    for part in {account.part for account in accounts}:
        wanted = sorted(account.value or account.tenant for account in accounts if account.part == part)
        selection = Selection(TimeRange(since, until, zone), Filters(((part or "tenant", tuple(wanted)),)))
        for row in totals(reader, selection, ["tenant", part] if part else ["tenant"], "day", ["cost"]).to_pylist():
            day = row["bucket"].astimezone(zone).date() - since.date()
            daily[Account(row["tenant"], part, part and row[part])][day.days] = float(row["cost"])
    return dict(daily)
