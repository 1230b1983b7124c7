"""A budget's periods, and the most that a call can cost."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from fleetmeter_core.coordination import Extent
from fleetmeter_core.deployments import Offer
from fleetmeter_core.events.admission import Budget, Period
from fleetmeter_core.price_book import PriceBook, Quantities, Scope, cost_picos, rates_for

# For a model whose context window neither its server nor an admin has given.
ASSUMED_INPUT_TOKENS_MAX = 2**20
ASSUMED_OUTPUT_TOKENS_MAX = 2**18

_ADJECTIVES = {"total": "total", "day": "daily", "month": "monthly"}


class Account(NamedTuple):
    """A tenant, or one of its jobs."""

    tenant: str
    job: str | None


class Line(NamedTuple):
    """An account in one period, which is named by its first day in the billing zone."""

    tenant: str
    job: str | None
    per: Period
    first_day: date | None


def accounts_of(tenant: str, job: str | None) -> tuple[Account, ...]:
    """A job's spend is its tenant's too."""
    return (Account(tenant, None),) if job is None else (Account(tenant, None), Account(tenant, job))


def lines_of(account: Account, day: date) -> Iterator[Line]:
    """The lines that money spent on this day counts in."""
    yield Line(*account, "total", None)
    yield Line(*account, "month", day.replace(day=1))
    yield Line(*account, "day", day)


def line_of(budget: Budget, today: date) -> Line:
    return next(line for line in lines_of(Account(budget.tenant, budget.job), today) if line.per == budget.per)


def is_long_past(line: Line, today: date) -> bool:
    """Whether no budget can ask about the line again, even if the clock is set back a little."""
    return line.first_day is not None and (today - line.first_day).days > (32 if line.per == "month" else 1)


def resets_at(budget: Budget, today: date, zone: ZoneInfo) -> datetime | None:
    if budget.per == "total":
        return None
    next_month = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
    return datetime.combine(today + timedelta(days=1) if budget.per == "day" else next_month, time(), zone)


def name_of(budget: Budget) -> str:
    owner = f"tenant {budget.tenant}" if budget.job is None else f"job {budget.job} of tenant {budget.tenant}"
    return f"{_ADJECTIVES[budget.per]} budget of {owner}"


def worst_case_picos(
    book: PriceBook, tenant: str, offer: Offer, extent: Extent, *, context_window: int | None, now: datetime
) -> int | None:
    """The most that the call can cost at any price that it may end under. None for a remote model with no price."""
    scope = Scope(offer.provider, offer.model, tenant, offer.node)
    latest_end = now + timedelta(seconds=offer.queue_timeout_s + offer.call_timeout_s)
    prices = [book.price_at(scope, at) for at in (now, *(at for at in book.changes(scope) if now < at <= latest_end))]
    if prices[0] is None and not offer.is_local:
        return None
    input_tokens = extent.input_tokens or context_window or ASSUMED_INPUT_TOKENS_MAX
    reply_tokens = (
        (context_window or ASSUMED_OUTPUT_TOKENS_MAX) if extent.output_tokens is None else extent.output_tokens
    )
    most = Quantities(round(offer.call_timeout_s * 1e6), input_tokens, 0, 0, reply_tokens * extent.replies)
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
