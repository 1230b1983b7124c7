"""Tells a 429 that one request earned by its size from one that says that the credential is too busy."""

import re

from fleetmeter_core.keys import Headers

# A prompt stands out if it has this many tokens, and is this many times the usual one.
LARGE_TOKENS_MIN = 1000
TIMES_USUAL_MIN = 4
# The part of the usual size that each served call decides, and for how long the last one shows that others get through.
LATEST_SHARE = 0.1
EVIDENCE_S = 60

_LIMIT_HEADERS = (
    b"x-ratelimit-limit-tokens",
    b"anthropic-ratelimit-input-tokens-limit",
    b"anthropic-ratelimit-tokens-limit",
)
# OpenAI's words, and Anthropic's, which it uses whatever the request's size.
_SAYS_TOO_LARGE = re.compile(rb"request too large", re.IGNORECASE)
_STATED_LIMIT = re.compile(rb"of ([\d,]{1,15}) input tokens per minute")


class PromptSizes:
    """Of the calls that a credential has lately served."""

    def __init__(self) -> None:
        self._usual_tokens = 0.0
        self._served_at = -float("inf")

    def note_served(self, tokens: int, now: float) -> None:
        share = LATEST_SHARE if now - self._served_at <= EVIDENCE_S else 1
        self._usual_tokens += (tokens - self._usual_tokens) * share
        self._served_at = now

    def is_too_large(self, tokens: int, headers: Headers, body: bytes, now: float) -> bool:
        """A provider that is truly too busy turns away the usual calls too, and those cut the cap."""
        stated = [headers.get(name, b"") for name in _LIMIT_HEADERS]
        stated += [number.replace(b",", b"") for number in _STATED_LIMIT.findall(body)]
        return (
            _SAYS_TOO_LARGE.search(body) is not None
            or any(limit.isdigit() and 0 < float(limit) <= tokens for limit in stated)
            or (
                now - self._served_at <= EVIDENCE_S
                and tokens >= max(LARGE_TOKENS_MIN, self._usual_tokens * TIMES_USUAL_MIN)
            )
        )
