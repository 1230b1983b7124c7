"""What a provider bills, by the names that a call and a price have for it.

A call's counts overlap: its input includes its cached tokens, and those its cached audio. Its meters do not.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any
lazy from difflib import get_close_matches

from msgspec import Meta

from fleetmeter_core.events.fields import Tokens

# A whole number for one call, or an array of them for a batch: the arithmetic is the same.
type Whole = Any

# These are fields of a call. All further counts are in its `quantities`.
TOKEN_COUNTS = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")
# These two follow from the call itself. The first is counted in microseconds.
SECONDS, CALLS = "seconds", "calls"
# Before the name of a count, it means the tokens of the model that advised the call's own.
ADVISOR = "advisor_"

# Each further count of tokens that is included in one of the call's own.
WHOLE_OF = {
    "cache_write_1h_tokens": "cache_write_tokens",
    # Only where the provider bills reasoning apart.
    "output_reasoning_tokens": "output_tokens",
    **{f"cached_{medium}_tokens": "cached_tokens" for medium in ("audio", "image")},
    **{
        f"{side}_{medium}_tokens": f"{side}_tokens"
        for side in ("input", "output")
        for medium in ("audio", "image", "video")
    },
}

_USUAL_FEES = ("web_searches", "file_searches", "x_searches", "code_executions", "image_generations", "audio_seconds")

QUANTITIES_MAX = 32
_NAME = rf"^(?!(?:{'|'.join((*TOKEN_COUNTS, SECONDS, CALLS))})\Z)[a-z][a-z0-9_]{{0,63}}\Z"
FurtherQuantities = Annotated[dict[Annotated[str, Meta(pattern=_NAME)], Tokens], Meta(max_length=QUANTITIES_MAX)]

_RATE_NAME = re.compile(r"per_million_[a-z][a-z0-9_]{0,56}|per_thousand_[a-z][a-z0-9_]{0,63}")
_SNAPSHOT_DATE = re.compile(r"(?<=.)[-@]20\d\d(-?)(?:0[1-9]|1[0-2])\1[0-3]\d\Z")


def meters(counts: Mapping[str, Whole]) -> dict[str, Whole]:
    """The same names, with each token counted under just one. A token count that is missing is 0."""
    found = dict.fromkeys(TOKEN_COUNTS, 0) | dict(counts)
    in_cache = found["cached_tokens"] + found["cache_write_tokens"]
    found["input_tokens"] = _at_least_0(found["input_tokens"] - in_cache)
    for part, whole in WHOLE_OF.items():
        if part not in found:
            continue
        if whole == "input_tokens":
            if (cached := part.replace("input", "cached")) in WHOLE_OF:
                found[part] = _at_least_0(found[part] - counts.get(cached, 0))
            # A reply may not say how much of its audio was cached. What the uncached input has no room for was.
            excess = _at_least_0(found[part] - found[whole])
            found[part] = found[part] - excess + _at_least_0(excess - in_cache)
        found[whole] = _at_least_0(found[whole] - found[part])
    return found


def advisors_counts(counts: Mapping[str, Whole]) -> dict[str, Whole]:
    """Under the names that they would have on a call of the advisor's own."""
    return {name.removeprefix(ADVISOR): count for name, count in counts.items() if name.startswith(ADVISOR)}


def rate_name(meter: str) -> str:
    if meter == SECONDS:
        return "per_second"
    return f"per_million_{meter.removesuffix('_tokens')}" if meter.endswith("_tokens") else f"per_thousand_{meter}"


def meter_of(rate: str) -> str:
    if rate == "per_second":
        return SECONDS
    name = rate.split("_", 2)[2]
    return f"{name}_tokens" if rate.startswith("per_million") else name


def check_rate_name(name: str) -> None:
    if not _RATE_NAME.fullmatch(name) or name.endswith("_tokens") or meter_of(name) == SECONDS:
        raise ValueError(
            f"{name[:80]!r} is not the name of a rate, such as per_million_input_audio or per_thousand_web_searches"
        )


def check_spelling(name: str) -> None:
    """Any name may be a rate's, so a slip in a usual one would charge nothing and leave the old rate in force."""
    usual = [*TOKEN_COUNTS, *WHOLE_OF, "output_citation_tokens", CALLS, *_USUAL_FEES]
    if (meter := meter_of(name)) not in usual:
        rates = {each.removesuffix("_tokens"): rate_name(each) for each in usual}
        if near := get_close_matches(meter.removesuffix("_tokens"), rates, 1, 0.8):
            raise ValueError(f"{name} is not a rate, though {rates[near[0]]} is")


def undated(model: str) -> str:
    """A model's usual name: `gpt-5` for `gpt-5-2025-08-07`, and `claude-opus-4` for `claude-opus-4-20250514`."""
    return _SNAPSHOT_DATE.sub("", model)


def _at_least_0(count: Whole) -> Whole:
    return count * (count > 0)
