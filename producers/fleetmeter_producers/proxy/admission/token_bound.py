"""The most that a request can use, in any of the formats. Where the body leaves doubt, the larger figure is taken."""

import re
from typing import Any

import msgspec

from fleetmeter_core.coordination import TokenBound
from fleetmeter_core.events.fields import TOKENS_MAX

# No token is shorter than a byte. This covers what a chat template and a provider's tool preamble add.
TEMPLATE_TOKENS = 64
TOOL_PREAMBLE_TOKENS = 1024
_COPIES_MAX = 1_000_000

# The server fetches, recalls or unpacks something, so the prompt may be longer than the body.
_BRINGS_MORE_INPUT = re.compile(
    rb'"(?:previous_response_id|conversation|mcp_servers|web_search_options|file_id|images|image_url)"\s*:\s*["{\[]'
    rb'|"type"\s*:\s*"(?:image|document|file|input_file|item_reference|mcp|(?:web|code|file|advisor)_\w+)"'
)


class _Limits(msgspec.Struct):
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    n_predict: Any = None
    n: Any = None
    n_cmpl: Any = None
    best_of: Any = None
    options: Any = None
    prompt: Any = None
    tools: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(_Limits).decode


def token_bound_of(body: bytes, *, generates: bool) -> TokenBound:
    try:
        asked = _decode(body)
    except ValueError, RecursionError:
        return TokenBound(input_tokens=None, output_tokens=None)
    # Completions take a list of prompts, or one prompt as a list of token numbers.
    is_batch = isinstance(asked.prompt, list) and not all(isinstance(part, int) for part in asked.prompt)
    prompts = min(len(asked.prompt), _COPIES_MAX) if is_batch else 1
    input_tokens = len(body) + TEMPLATE_TOKENS + (TOOL_PREAMBLE_TOKENS if len(asked.tools) else 0)
    if isinstance(asked.prompt, dict) or _BRINGS_MORE_INPUT.search(body):
        input_tokens = 0
    num_predict = asked.options.get("num_predict") if isinstance(asked.options, dict) else None
    limits = (asked.max_tokens, asked.max_completion_tokens, asked.max_output_tokens, asked.n_predict, num_predict)
    return TokenBound(
        input_tokens=input_tokens or None,
        output_tokens=_largest(limits, TOKENS_MAX) if generates else 0,
        replies=min(prompts * (_largest((asked.n, asked.n_cmpl, asked.best_of), _COPIES_MAX) or 1), _COPIES_MAX),
    )


def _largest(values: tuple[Any, ...], most: int) -> int | None:
    """None if none is given, or if any is not a plain limit: -1 means no limit to llama.cpp and Ollama."""
    given = [value for value in values if value is not None]
    if not given or not all(type(value) is int and value > 0 for value in given):
        return None
    return min(int(max(given)), most)
