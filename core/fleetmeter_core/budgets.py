"""A budget's accounts and periods."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fleetmeter_core.events.admission import Budget, Period
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.worst_case import worst_case_picos as worst_case_picos

_ADJECTIVES = {"total": "total", "day": "daily", "month": "monthly"}


class Account(NamedTuple):
    """A tenant, or one of its jobs."""

    tenant: str
    job: str | None


class BudgetPeriod(NamedTuple):
    """An account in one period, which is named by its first day in the billing zone."""

    tenant: str
    job: str | None
    per: Period
    first_day: date | None


def accounts_of(tenant: str, job: str | None) -> tuple[Account, ...]:
    """A job's spend is its tenant's too."""
    return (Account(tenant, None),) if job is None else (Account(tenant, None), Account(tenant, job))


def periods_of(account: Account, day: date) -> Iterator[BudgetPeriod]:
    """The lines that money spent on this day counts in."""
    yield BudgetPeriod(*account, "total", None)
    yield BudgetPeriod(*account, "month", day.replace(day=1))
    yield BudgetPeriod(*account, "day", day)


def period_of(budget: SpendLimit, today: date) -> BudgetPeriod:
    return next(period for period in periods_of(Account(budget.tenant, budget.job), today) if period.per == budget.per)


def is_long_past(period: BudgetPeriod, today: date) -> bool:
    """Whether no budget can ask about the line again, even if the clock is set back a little."""
    return period.first_day is not None and (today - period.first_day).days > (32 if period.per == "month" else 1)


def resets_at(budget: SpendLimit, today: date, zone: ZoneInfo) -> datetime | None:
    if budget.per == "total":
        return None
    next_month = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
    return datetime.combine(today + timedelta(days=1) if budget.per == "day" else next_month, time(), zone)


def name_of(budget: Budget | SpendLimit) -> str:
    owner = f"tenant {budget.tenant}" if budget.job is None else f"job {budget.job} of tenant {budget.tenant}"
    return f"{_ADJECTIVES[budget.per]} budget of {owner}"
