"""The most that a call can cost, which is what a budget reserves for it."""

from datetime import datetime, timedelta

from fleetmeter_core.coordination import TokenBound
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.price_book import PriceBook, Quantities, Scope, cost_picos, rates_for

# For a model whose context window neither its server nor an admin has given.
ASSUMED_INPUT_TOKENS_MAX = 2**20
ASSUMED_OUTPUT_TOKENS_MAX = 2**18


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
