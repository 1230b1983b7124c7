"""From a `usage` object to token counts, by one set of rules whatever the format or the server."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from fleetmeter_core.events.fields import TOKENS_MAX

# A usage object's counts under the names below. Any further name is a quantity of the call's.
NamedCounts = dict[str, int]


def _modalities(side: str) -> dict[str, str]:
    return {f"{kind}_tokens": f"{side}_{kind}_tokens" for kind in ("audio", "image", "video")}


_INPUT_DETAILS = _modalities("input") | {
    "cached_tokens": "cached",
    "cache_read_input_tokens": "cached",
    "cache_write_tokens": "written",
    "created_cache_tokens": "written",
    "cache_creation_tokens": "written",
    "cache_creation_input_tokens": "written",
    "cached_tokens_details": {"audio_tokens": "cached_audio_tokens", "image_tokens": "cached_image_tokens"},
    "cache_creation_token_details": {"ephemeral_1h_input_tokens": "cache_write_1h_tokens"},
}
_OUTPUT_DETAILS = _modalities("output") | {"reasoning_tokens": "reasoning", "thinking_tokens": "reasoning"}
_NAMES: dict[str, Any] = {
    # The whole prompt, and the parts of it that were read from the cache and written to it.
    "prompt_tokens": "prompt",
    "promptTokens": "prompt",
    "cached_tokens": "cached",
    "num_cached_tokens": "cached",
    "prompt_tokens_details": _INPUT_DETAILS,
    "prompt_token_details": _INPUT_DETAILS,
    "input_tokens_details": _INPUT_DETAILS,
    "input_token_details": _INPUT_DETAILS,
    # Anthropic and DeepSeek give the prompt as parts that add up to it.
    "input_tokens": "uncached",
    "prompt_cache_miss_tokens": "uncached",
    "cache_read_input_tokens": "cached_apart",
    "prompt_cache_hit_tokens": "cached_apart",
    "cache_creation_input_tokens": "written_apart",
    "cache_creation": {"ephemeral_5m_input_tokens": "written_5m", "ephemeral_1h_input_tokens": "cache_write_1h_tokens"},
    "completion_tokens": "output",
    "completionTokens": "output",
    "output_tokens": "output",
    "reasoning_tokens": "reasoning",
    "completion_tokens_details": _OUTPUT_DETAILS,
    "output_tokens_details": _OUTPUT_DETAILS,
    "total_tokens": "total",
    "totalTokens": "total",
    "server_tool_use": {"web_search_requests": "web_searches"},
    "server_side_tool_usage_details": {"web_search_calls": "web_searches", "x_search_calls": "x_searches"},
    "tool_calls_details": {"search_web": {"invocation": "web_searches"}},
    "num_search_queries": "web_searches",
    "citation_tokens": "output_citation_tokens",
    "seconds": "audio_seconds",
    "prompt_audio_seconds": "audio_seconds",
}
# In Responses, which has these details, input_tokens is the whole prompt.
_RESPONSES_NAMES = _NAMES | {"input_tokens": "prompt"}
_PROMPT_PARTS = ("uncached", "cached_apart", "written_apart")
_USUAL = frozenset(("prompt", "cached", "written", "output", "reasoning", "total"))
_NOT_QUANTITIES = _USUAL | {*_PROMPT_PARTS, "written_5m"}


class TokenCounts(msgspec.Struct, gc=False):
    """As on a call: the input includes what was cached and written, and the output includes reasoning."""

    input_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    total_tokens: int | None = None
    quantities: dict[str, int] | None = None
    # The server's own figures contradict each other, so these are the likeliest reading of them.
    doubtful: bool = False


def named_counts(usage: Any) -> NamedCounts:
    """What cannot be a count is left out."""
    named: NamedCounts = {}
    if type(usage) is dict:
        _gather(usage, _RESPONSES_NAMES if "input_tokens_details" in usage else _NAMES, named)
    return named


def _gather(usage: dict[str, Any], names: dict[str, Any], named: NamedCounts) -> None:
    for theirs, value in usage.items():
        ours = names.get(theirs)
        if type(ours) is str:
            # Of two names for one count, the larger is taken. Seconds of audio are billed whole.
            if type(value) is int:
                if 0 <= value <= TOKENS_MAX and (ours not in named or value > named[ours]):
                    named[ours] = value
            elif type(value) is float and named.get(ours, 0) <= value <= TOKENS_MAX:
                named[ours] = math.ceil(value)
        elif ours and type(value) is dict:
            _gather(value, ours, named)


def updated(earlier: NamedCounts, later: NamedCounts) -> NamedCounts:
    """Counts in a stream are running totals: a later one replaces the earlier, unless it is missing or zero."""
    merged = earlier | {name: count for name, count in later.items() if count or name not in earlier}
    # A zero does count where the prompt's tokens have only moved, as when all of it turns out to be cached.
    parts = {name: later.get(name, earlier.get(name)) for name in _PROMPT_PARTS}
    if sum(filter(None, parts.values())) >= sum(earlier.get(name, 0) for name in _PROMPT_PARTS):
        merged |= {name: count for name, count in parts.items() if count is not None}
    if not later.get("total"):
        merged.pop("total", None)
    return merged


def summed(parts: Iterable[NamedCounts]) -> NamedCounts:
    whole: NamedCounts = {}
    for part in parts:
        for name, count in part.items():
            whole[name] = whole.get(name, 0) + count
    return whole


def fill_counts(counts: TokenCounts, named: NamedCounts) -> None:
    get = named.get
    input_tokens, output_tokens, total = get("prompt"), get("output"), get("total")
    cached, written, apart = get("cached"), get("written"), 0
    if not _USUAL.issuperset(named):
        written_apart = get("written_apart") or get("written_5m", 0) + get("cache_write_1h_tokens", 0)
        cached = cached or get("cached_apart", cached)
        written = written or written_apart or get("written_apart", written)
        if not input_tokens:
            apart = get("cached_apart", 0) + written_apart
            input_tokens = get("uncached", 0) + apart
        counts.quantities = {name: count for name, count in named.items() if count and name not in _NOT_QUANTITIES}
    # No prompt is empty, so a zero means that the server did not count.
    input_tokens = input_tokens or None
    if input_tokens is None and not output_tokens:
        output_tokens = None
    counts.input_tokens, counts.cached_tokens, counts.cache_write_tokens = input_tokens, cached, written
    counts.output_tokens, counts.reasoning_tokens, counts.total_tokens = output_tokens, get("reasoning"), total or None
    counts.doubtful = apart > 0 and "uncached" not in named and not total
    # Some gateways leave the parts that are given apart out of their total.
    if total and total != (input_tokens or 0) + (output_tokens or 0) != total + apart:
        _reconcile(counts, total)
    if "output_citation_tokens" in named:
        # Only Perplexity has citations. Its reasoning has a rate of its own, and is not in the completion or the total.
        counts.output_tokens = (output_tokens or 0) + (reasoning := get("reasoning", 0))
        if reasoning:
            counts.quantities = (counts.quantities or {}) | {"output_reasoning_tokens": reasoning}
    if cached or written or counts.reasoning_tokens:
        _fit_parts(counts)


def _reconcile(counts: TokenCounts, total: int) -> None:
    """Account for a total that is not the input plus the output."""
    input_tokens, output_tokens = counts.input_tokens, counts.output_tokens
    gap = total - (input_tokens or 0) - (output_tokens or 0)
    cache, reasoning = (counts.cached_tokens or 0) + (counts.cache_write_tokens or 0), counts.reasoning_tokens or 0
    if gap < 0:
        counts.doubtful = True
    elif input_tokens is None:
        counts.input_tokens = None if output_tokens is None else gap
    elif output_tokens is None:
        counts.output_tokens = gap
    elif gap == reasoning:
        counts.output_tokens = output_tokens + gap
    elif gap in (cache, cache + reasoning):
        counts.input_tokens, counts.output_tokens = input_tokens + cache, output_tokens + gap - cache
    elif counts.quantities and "audio_seconds" in counts.quantities:
        # Mistral has the tokens of a recording only in its total.
        counts.input_tokens, counts.doubtful = input_tokens + gap, True
    else:
        # Gemini has its reasoning only in its total.
        counts.output_tokens, counts.reasoning_tokens, counts.doubtful = output_tokens + gap, reasoning + gap, True


def _fit_parts(counts: TokenCounts) -> None:
    """A part that is larger than its whole was not counted in it."""
    cache = (counts.cached_tokens or 0) + (counts.cache_write_tokens or 0)
    if counts.input_tokens is not None and cache > counts.input_tokens:
        counts.input_tokens, counts.doubtful = counts.input_tokens + cache, True
    if (reasoning := counts.reasoning_tokens or 0) > (counts.output_tokens or 0):
        counts.output_tokens, counts.doubtful = (counts.output_tokens or 0) + reasoning, True
