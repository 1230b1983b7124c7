"""A budget's accounts and periods."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from typing import NamedTuple, Protocol
from zoneinfo import ZoneInfo

from fleetmeter_core.events.admission import Budget, Period
from fleetmeter_core.events.reassignments import Reassignment
from fleetmeter_core.key_lines import KeyLines, lines_of
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.reassignments import tenant_after

# The fields of a call by which a budget may cover only a part of a tenant, and the word for each.
PARTS = {"job": "job", "user": "user", "key_id": "key"}
_ADJECTIVES = {"total": "total", "day": "daily", "month": "monthly"}


class Spender(Protocol):
    """A call, a reservation or a budget."""

    @property
    def tenant(self) -> str: ...
    @property
    def job(self) -> str | None: ...
    @property
    def user(self) -> str | None: ...
    @property
    def key_id(self) -> str | None: ...


class Account(NamedTuple):
    """A tenant, or that part of it whose calls have this value of one of the PARTS."""

    tenant: str
    part: str | None = None
    value: str | None = None


class BudgetPeriod(NamedTuple):
    """An account in one period, which is named by its first day in the billing zone."""

    account: Account
    per: Period
    first_day: date | None


def accounts_of(spender: Spender, key_lines: KeyLines) -> list[Account]:
    """The tenant's account, and then those of the job, the user and the key."""
    tenant = spender.tenant
    parts = (each for part in PARTS for each in accounts_for(tenant, part, getattr(spender, part), key_lines))
    return [Account(tenant), *parts]


def accounts_for(tenant: str, part: str, value: str | None, key_lines: KeyLines) -> list[Account]:
    """Those that a call counts in for having this value of one of the PARTS."""
    values = lines_of(key_lines, value) if part == "key_id" else (value,)
    return [Account(tenant, part, each) for each in values if each]


def payer_of(spender: Spender, reassignments: Sequence[Reassignment], at: datetime) -> str:
    """The tenant that the ledger will book a call under."""
    return tenant_after(reassignments, spender.tenant, at, job=spender.job, user=spender.user, key_id=spender.key_id)


def account_of(budget: Budget | SpendLimit) -> Account:
    return accounts_of(budget, {})[-1]


def periods_of(account: Account, day: date) -> Iterator[BudgetPeriod]:
    """The lines that money spent on this day counts in."""
    yield BudgetPeriod(account, "total", None)
    yield BudgetPeriod(account, "month", day.replace(day=1))
    yield BudgetPeriod(account, "day", day)


def period_of(budget: SpendLimit, today: date) -> BudgetPeriod:
    return next(period for period in periods_of(account_of(budget), today) if period.per == budget.per)


def is_long_past(period: BudgetPeriod, today: date) -> bool:
    """Whether no budget can ask about the line again, even if the clock is set back a little."""
    return period.first_day is not None and (today - period.first_day).days > (32 if period.per == "month" else 1)


def resets_at(budget: SpendLimit, today: date, zone: ZoneInfo) -> datetime | None:
    if budget.per == "total":
        return None
    next_month = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
    return datetime.combine(today + timedelta(days=1) if budget.per == "day" else next_month, time(), zone)


def name_of(budget: Budget | SpendLimit) -> str:
    tenant, part, value = account_of(budget)
    owner = f"{PARTS[part]} {value} of tenant {tenant}" if part else f"tenant {tenant}"
    return f"{_ADJECTIVES[budget.per]} budget of {owner}"
