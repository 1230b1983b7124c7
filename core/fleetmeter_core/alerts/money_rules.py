"""The symptoms in budgets, spend and prices. Each ends below the figure that starts it, so that none flaps."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import batched
from typing import NamedTuple

from fleetmeter_core.alerts.alert import AlertKind, AlertTopic, Level, Symptom
from fleetmeter_core.budgets import name_of
from fleetmeter_core.currencies import minor_places
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.text import counted, money_text

LOW_SHARE = Decimal("0.8")
# An open alert ends once the spend, or its forecast, is this share of the limit below what starts it.
SLACK_SHARE = Decimal("0.05")
# A budget that never resets is forecast this far.
TOTAL_HORIZON_DAYS = 7

SPIKE_FACTOR = 3
SPIKE_LINGERS_FACTOR = 1.5
# A tenant's spend in each of these last hours is compared with its own in as many hours on each earlier day.
SPIKE_WINDOWS_HOURS = (2, 24)
USUAL_DAYS = 14
USUAL_DAYS_MIN = 3
# In cents, or the currency's like. Less than this is not worth a message, however unusual.
SPIKE_MINOR_UNITS_MIN = 500

UNPRICED_DAYS = 31


class BudgetUse(NamedTuple):
    budget: SpendLimit
    spent: Decimal
    resets_at: datetime | None

    def topic(self, kind: AlertKind, billing: Billing) -> AlertTopic:
        """Each period has its own, so one that begins over its limit is told anew."""
        budget, until = self.budget, self.resets_at and self.resets_at.astimezone(billing.zone)
        period = f"{budget.per} until {until:%Y-%m-%d}" if until else budget.per
        return AlertTopic(
            kind=kind, tenant=budget.tenant, job=budget.job, user=budget.user, key_id=budget.key_id, detail=period
        )

    def text(self, state: str, billing: Billing) -> str:
        amounts = self.spent, self.budget.limit
        spent, limit = (money_text(amount, billing.currency, like=self.budget.limit) for amount in amounts)
        reset = f" It resets on {self.resets_at.astimezone(billing.zone):%Y-%m-%d}." if self.resets_at else ""
        return f"The {name_of(self.budget)} {state}: {spent} of {limit} {billing.currency} is used.{reset}"


class ComingSpend(NamedTuple):
    """What a budget's account will spend in the days that are forecast."""

    expected: float
    # The low end of the forecast's range. NaN if there are too few days to tell.
    low: float
    # On which day, counted from today, it is expected to have spent what is left.
    runs_out_in_days: int | None


def budget_symptoms(use: BudgetUse, billing: Billing) -> Iterator[Symptom]:
    # A limit of 0 is a ban, of which nobody needs telling.
    if not (limit := use.budget.limit) or (share := use.spent / limit) < LOW_SHARE - SLACK_SHARE:
        return
    level: Level = "raised" if LOW_SHARE <= share < 1 else "lingering"
    yield Symptom(use.topic("budget_low", billing), level, "warning", use.text(f"is at {int(share * 100)}%", billing))
    if share >= 1:
        yield Symptom(use.topic("budget_spent", billing), "raised", "critical", use.text("is spent", billing))


def forecast_days(use: BudgetUse, today: date, billing: Billing) -> int:
    """With today. A daily budget has none, since the forecast knows nothing of hours."""
    if use.budget.per == "day" or not use.budget.limit:
        return 0
    return (use.resets_at.astimezone(billing.zone).date() - today).days if use.resets_at else TOTAL_HORIZON_DAYS


def forecast_symptoms(use: BudgetUse, coming: ComingSpend, today: date, billing: Billing) -> Iterator[Symptom]:
    """It starts when even the low end of the forecast passes the limit, so a few dear days do not raise it."""
    left = float(use.budget.limit - use.spent)
    if coming.expected >= left - float(SLACK_SHARE * use.budget.limit):
        day = None if coming.runs_out_in_days is None else today + timedelta(coming.runs_out_in_days)
        text = use.text(f"is forecast to run out on {day}" if day else "is forecast to be nearly spent", billing)
        level: Level = "raised" if coming.low >= left > 0 else "lingering"
        yield Symptom(use.topic("budget_forecast", billing), level, "warning", text)


def usual_spend(hourly: Sequence[float]) -> list[float] | None:
    """For each of the windows, from whole days of hours. None for a tenant that has spent on too few days.

    It is what the second dearest day had, so that a weekly job is usual, and one earlier spike is not.
    """
    days = [day for day in batched(hourly, 24, strict=True) if any(day)]
    if len(days) < USUAL_DAYS_MIN:
        return None
    return [
        sorted(max(sum(day[start : start + hours]) for start in range(25 - hours)) for day in days)[-2]
        for hours in SPIKE_WINDOWS_HOURS
    ]


def spike_symptoms(tenant: str, hourly: Sequence[float], usual: Sequence[float], billing: Billing) -> Iterator[Symptom]:
    """`hourly` ends with the hour that is running."""
    least = SPIKE_MINOR_UNITS_MIN / 10 ** minor_places(billing.currency) / SPIKE_FACTOR
    factor, hours, high = max(
        (sum(hourly[-hours:]) / max(high, least), hours, high)
        for hours, high in zip(SPIKE_WINDOWS_HOURS, usual, strict=True)
    )
    if factor >= SPIKE_LINGERS_FACTOR:
        spent, usually = (money_text(Decimal(amount), billing.currency) for amount in (sum(hourly[-hours:]), high))
        text = (
            f"Tenant {tenant} has spent {spent} {billing.currency} within {hours} hours. "
            f"It usually spends at most {usually} in that time."
        )
        level: Level = "raised" if factor >= SPIKE_FACTOR else "lingering"
        yield Symptom(AlertTopic(kind="spend_spike", tenant=tenant), level, "warning", text)


def unpriced_symptoms(provider: str, model: str, calls: int) -> Iterator[Symptom]:
    if calls:
        text = (
            f"{provider}/{model} has {counted(calls, 'call')} with no price in the last {UNPRICED_DAYS} days. "
            "Set one with `fleetmeter provider model`, from the first call's day."
        )
        yield Symptom(AlertTopic(kind="unpriced_calls", model=model, detail=provider), "raised", "warning", text)
