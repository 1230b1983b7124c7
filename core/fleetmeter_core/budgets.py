"""A budget's periods, and the most that a call can cost."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fleetmeter_core.coordination import TokenBound
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.admission import Budget, Period
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.price_book import PriceBook, Quantities, Scope, cost_picos, rates_for

# For a model whose context window neither its server nor an admin has given.
ASSUMED_INPUT_TOKENS_MAX = 2**20
ASSUMED_OUTPUT_TOKENS_MAX = 2**18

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


def worst_case_picos(
    book: PriceBook,
    tenant: str,
    deployment: Deployment,
    token_bound: TokenBound,
    *,
    context_window: int | None,
    now: datetime,
) -> int | None:
    """The most that the call can cost at any price that it may end under. None for a remote model with no price."""
    scope = Scope(deployment.provider, deployment.model, tenant, deployment.node)
    latest_end = now + timedelta(seconds=deployment.queue_timeout_s + deployment.call_timeout_s)
    prices = [book.price_at(scope, at) for at in (now, *(at for at in book.changes(scope) if now < at <= latest_end))]
    if prices[0] is None and not deployment.is_local:
        return None
    input_tokens = token_bound.input_tokens or context_window or ASSUMED_INPUT_TOKENS_MAX
    reply_tokens = (
        (context_window or ASSUMED_OUTPUT_TOKENS_MAX)
        if token_bound.output_tokens is None
        else token_bound.output_tokens
    )
    most = Quantities(round(deployment.call_timeout_s * 1e6), input_tokens, 0, 0, reply_tokens * token_bound.replies)
    worst = 0
    for price in filter(None, prices):
        for length in (
            0,
            *(tier.above_input_tokens + 1 for tier in price.tiers if tier.above_input_tokens < input_tokens),
        ):
            rates = rates_for(price, length)
            dearest_input = max(rates.per_million_input, rates.per_million_cached, rates.per_million_cache_write)
            worst = max(worst, cost_picos(most, rates._replace(per_million_input=dearest_input)))
    return worst
