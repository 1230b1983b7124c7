"""The most that a call can cost, which is what a budget reserves for it."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from itertools import product

from fleetmeter_core.coordination import TokenBound
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.prices import WEEK_MINUTES, turns_of
from fleetmeter_core.price_book import PriceBook, Scope, rates_of
from fleetmeter_core.quantities import CALLS, SECONDS, WHOLE_OF
from fleetmeter_core.tariff import NO_RATE, STANDARD_REGIONS, STANDARD_TIERS, Circumstances, charge

# For a model whose context window neither its server nor an admin has given.
ASSUMED_INPUT_TOKENS_MAX = 2**20
ASSUMED_OUTPUT_TOKENS_MAX = 2**18
# For a tool whose uses the request does not limit.
ASSUMED_TOOL_CALLS_MAX = 100
# Anthropic ends a turn after so many rounds of its own tools.
ASSUMED_ROUNDS_MAX = 10
# For a model that is billed by the length of a recording, which the request does not tell.
ASSUMED_AUDIO_SECONDS_MAX = 3 * 3600

_ADVISOR_CALLS = "advisor_calls"
# Any prompt or reply may turn out to be of these, whatever the request says.
_UNASKED = {
    "input_tokens": ("cached_tokens", "cache_write_tokens", "input_image_tokens", "input_video_tokens"),
    "output_tokens": ("output_image_tokens", "output_video_tokens", "output_reasoning_tokens"),
}


def worst_case_picos(
    book: PriceBook,
    tenant: str,
    deployment: Deployment,
    token_bound: TokenBound,
    *,
    context_window: int | None,
    now: datetime,
) -> int | None:
    """At the dearest rates that the request can choose, under any price that it may end under.

    None for a remote model with no price, or with no rate for something that the request asks for.
    """
    scope = Scope(deployment.provider, deployment.model, tenant, deployment.node)
    latest_end = now + timedelta(seconds=deployment.queue_timeout_s + deployment.call_timeout_s)
    most = {name: ASSUMED_TOOL_CALLS_MAX if count is None else count for name, count in token_bound.quantities.items()}
    advisor_calls = most.pop(_ADVISOR_CALLS, 1)
    input_tokens = token_bound.input_tokens or context_window or ASSUMED_INPUT_TOKENS_MAX
    reply_tokens = token_bound.output_tokens
    reply_tokens = (context_window or ASSUMED_OUTPUT_TOKENS_MAX) if reply_tokens is None else reply_tokens
    tokens = {"input_tokens": input_tokens, "output_tokens": reply_tokens * token_bound.replies}
    # After each use of one of the provider's tools the model reads the prompt again, and that is billed.
    tool_uses = sum(count for name, count in most.items() if name not in WHOLE_OF)
    rounds = min(1 + tool_uses + (advisor_calls if token_bound.advisor_model else 0), ASSUMED_ROUNDS_MAX)
    most |= tokens | {"input_tokens": input_tokens * rounds, SECONDS: round(deployment.call_timeout_s * 1e6), CALLS: 1}
    asked = Circumstances(now, input_tokens, token_bound.service_tier, token_bound.region, None, deployment.is_local)
    own = _dearest(book, scope, asked, latest_end, most)
    if own is None or token_bound.advisor_model is None:
        return own
    # An advisor reads the whole exchange each time, and the request's limit does not hold for its answer.
    advice = {"input_tokens": sum(tokens.values()), "output_tokens": ASSUMED_OUTPUT_TOKENS_MAX}
    asked = asked._replace(prompt_tokens=advice["input_tokens"], service_tier=None)
    advisors = (token_bound.advisor_model, *token_bound.other_advisors)
    costs = [_dearest(book, scope._replace(model=model), asked, latest_end, advice) for model in advisors]
    return None if None in costs else own + advisor_calls * max(filter(None, costs), default=0)


def _dearest(
    book: PriceBook, scope: Scope, asked: Circumstances, latest_end: datetime, most: Mapping[str, int]
) -> int | None:
    """A part of the tokens, such as audio, is in `most` only to say that the request can cause it."""
    worst = 0
    for call in _possible(book, scope, asked, latest_end):
        tariff, used = book.tariff(scope, call), dict(most)
        if tariff and tariff.rate("audio_seconds") > 0:
            used = {meter: count for meter, count in most.items() if tariff.rate(meter) != NO_RATE}
            used["audio_seconds"] = ASSUMED_AUDIO_SECONDS_MAX
        rates = rates_of(tariff, used, is_local=call.is_local)
        if any(rates[meter] == NO_RATE for meter, count in used.items() if count):
            return None
        for whole, unasked in _UNASKED.items():
            asked_parts = (part for part in used if part in WHOLE_OF and ("output" in part) == ("output" in whole))
            rates[whole] = max(rates_of(tariff, (whole, *unasked, *asked_parts), is_local=call.is_local).values())
        worst = max(worst, charge({meter: count for meter, count in used.items() if meter not in WHOLE_OF}, rates)[0])
    return worst


def _possible(book: PriceBook, scope: Scope, asked: Circumstances, latest_end: datetime) -> Iterator[Circumstances]:
    """One for each set of rates that the call may end under."""
    times = book.breaks.times
    for start in (asked.at, *times[bisect_right(times, asked.at) : bisect_right(times, latest_end)]):
        tiers = [tier for price in book.prices_at(scope, start) for tier in price.tiers]
        waits = ((minute - Circumstances(start).minute) % WEEK_MINUTES for minute in turns_of(tiers))
        turns = (start.replace(second=0, microsecond=0) + timedelta(minutes=wait) for wait in waits)
        thresholds = {tier.above_input_tokens for tier in tiers if tier.above_input_tokens is not None}
        # A provider may serve the standard tier in place of the one asked for, and `auto` leaves it the choice.
        service_tiers = {None, None if asked.service_tier in STANDARD_TIERS else asked.service_tier}
        if asked.service_tier == "auto":
            service_tiers |= {tier.service_tier for tier in tiers}
        for at, length, service_tier, region in product(
            (start, *(at for at in turns if start < at <= latest_end)),
            {0, *(threshold + 1 for threshold in thresholds if threshold < asked.prompt_tokens)},
            service_tiers,
            {None, None if asked.region in STANDARD_REGIONS else asked.region},
        ):
            yield Circumstances(at, length, service_tier, region, None, asked.is_local)
