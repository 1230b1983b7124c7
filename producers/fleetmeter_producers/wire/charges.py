"""What a provider charges for besides the token totals, from a reply to the call's fields."""

from decimal import Decimal
from typing import Any

from fleetmeter_core.events.fields import NAME_LENGTH_MAX, TOKENS_MAX
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.quantities import ADVISOR, undated
from fleetmeter_producers.wire.counts import TokenCounts
from fleetmeter_producers.wire.reply import Reading, member
from fleetmeter_producers.wire.request import ModelRequest

_COST_MAX = 10**9
_NO_REGION = ("global", "not_available")


def fill_charges(call: Call, request: ModelRequest, reading: Reading) -> None:
    """For a remote call whose tokens are filled in."""
    usage = reading.usage or {}
    # Until its usage has come, a call is taken to be served as it asked.
    terms = usage or request.terms or {}
    call.service_tier = name_in(reading.service_tier) or tier_of(terms)
    call.region = region_of(terms)
    if (model := name_in(reading.model)) and model != call.model and undated(model) != undated(call.model):
        call.served_model = model
    call.reported_cost = _reported_cost(usage)
    quantities = (reading.tool_uses or {}) | (reading.quantities or {})
    if request.terms and "web_search_options" in request.terms and not reading.error:
        # A search model of Chat searches once for each call, and its usage does not say so.
        quantities.setdefault("web_searches", 1)
    if reading.advisor:
        call.advisor_model = name_in(reading.advisor_model)
        quantities |= _advisors_quantities(reading.advisor)
    if quantities:
        call.quantities = {each: min(count, TOKENS_MAX) for each, count in quantities.items() if count} or None


def tier_of(terms: dict[str, Any]) -> str | None:
    """From a request or a usage object, which have the same names for it."""
    return "fast" if terms.get("speed") == "fast" else name_in(terms.get("service_tier"))


def region_of(terms: dict[str, Any]) -> str | None:
    region = name_in(terms.get("inference_geo"))
    return None if region in _NO_REGION else region


def name_in(value: object) -> str | None:
    """The value, if an event can hold it as a name."""
    return value if type(value) is str and 0 < len(value) <= NAME_LENGTH_MAX and value.isprintable() else None


def _advisors_quantities(advisor: TokenCounts) -> dict[str, int]:
    totals = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")
    counts = {total: getattr(advisor, total) or 0 for total in totals} | (advisor.quantities or {})
    return {ADVISOR + each: count for each, count in counts.items()}


def _reported_cost(usage: dict[str, Any]) -> Decimal | None:
    """In US dollars, as OpenRouter, Perplexity and xAI give it."""
    cost = usage.get("cost")
    if cost is None:
        return dollars_in(usage.get("cost_in_usd_ticks"), exponent=-10)
    dollars = dollars_in(member(cost, "total_cost") if type(cost) is dict else cost)
    if dollars is not None and usage.get("is_byok"):
        # With the customer's own key, `cost` is only OpenRouter's fee, and the model's provider bills the rest.
        providers = dollars_in(member(usage.get("cost_details"), "upstream_inference_cost"))
        return None if providers is None else dollars + providers
    return dollars


def dollars_in(amount: object, exponent: int = 0) -> Decimal | None:
    if type(amount) not in (int, float):
        return None
    dollars = Decimal(str(amount)).scaleb(exponent)
    return dollars if dollars.is_finite() and 0 <= dollars < _COST_MAX else None
