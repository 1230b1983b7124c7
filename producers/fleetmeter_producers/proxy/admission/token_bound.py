"""The most that a request can use, in any of the formats. Where the body leaves doubt, the larger figure is taken."""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any

import msgspec

from fleetmeter_core.coordination import TokenBound
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.fields import TOKENS_MAX
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.wire.charges import name_in, region_of, tier_of
from fleetmeter_producers.wire.reply import member
from fleetmeter_producers.wire.request import CHOICES_MAX, ModelRequest, copies_of

# No token is shorter than a byte. This covers what a chat template and a provider's tool preamble add.
TEMPLATE_TOKENS = 64
TOOL_PREAMBLE_TOKENS = 1024
FURTHER_MODELS_MAX = 32

# The fields that end a reply in each format. A server passes over any other without a word.
_USUAL_LIMITS = {
    "chat": ("max_tokens", "max_completion_tokens"),
    "completions": ("max_tokens",),
    "responses": ("max_output_tokens",),
    "messages": ("max_tokens",),
    "ollama": ("num_predict",),
}
_LLAMA_CPP_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
# By the kind of server or the provider, where that differs.
_OWN_LIMITS = {
    ("llama.cpp", "chat"): _LLAMA_CPP_LIMITS,
    ("llama.cpp", "completions"): _LLAMA_CPP_LIMITS,
    ("llama.cpp", "responses"): (*_LLAMA_CPP_LIMITS, "max_output_tokens"),
    ("ollama", "chat"): ("max_tokens",),
    ("deepseek", "chat"): ("max_tokens",),
    # Their limits leave out reasoning.
    **dict.fromkeys(product(("xai", "x-ai", "perplexity"), ("chat", "responses")), ()),
}

# The server fetches, recalls or unpacks something, so the prompt may be longer than the body.
_BRINGS_MORE_INPUT = re.compile(
    rb'"(?:previous_response_id|conversation|mcp_servers|web_search_options|file_id|images|image_url'
    rb'|cached_content|search_parameters|plugins)"\s*:\s*["{\[]'
    rb'|"type"\s*:\s*"(?:image|document|file|input_file|item_reference|mcp|web_search|(?:web|code|file|advisor)_\w+'
    rb'|(?:audio|video)_url|x_search|image_generation|shell|openrouter:\w+)"'
)
_DEARER_INPUT = {
    "cache_write_1h_tokens": re.compile(rb'"ttl"\s*:\s*"1h"'),
    "input_audio_tokens": re.compile(rb'"type"\s*:\s*"(?:input_audio|audio_url)"'),
}
# JSON may spell any letter as an escape, which the patterns above would miss.
_ESCAPED_ASCII = re.compile(rb"\\u00(?:3[0-9]|5[fF]|[67][0-9a-fA-F])")
# By how a tool's type begins.
_TOOL_FEES = {
    "web_search": "web_searches",
    "file_search": "file_searches",
    "code_interpreter": "code_executions",
    "image_generation": "image_generations",
    "x_search": "x_searches",
    "advisor": "advisor_calls",
}


class _Asked(msgspec.Struct):
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    n_predict: Any = None
    options: Any = None
    best_of: Any = None
    prompt: msgspec.Raw = msgspec.Raw()
    tools: Any = None
    max_tool_calls: Any = None
    modalities: Any = None
    fallbacks: Any = None
    # OpenRouter's fallbacks.
    models: Any = None


_decode = msgspec.json.Decoder(_Asked).decode


def token_bound_for(request: ModelRequest, deployments: Sequence[Deployment]) -> TokenBound:
    """It holds on every one of the deployments."""
    terms, body = request.terms or {}, request.original
    bound = TokenBound(input_tokens=None, output_tokens=None, service_tier=tier_of(terms), region=region_of(terms))
    bound.replies = min(request.replies, CHOICES_MAX)
    if not request.format.bounded:
        return bound
    try:
        asked = _decode(body)
        if _ESCAPED_ASCII.search(body):
            body = msgspec.json.encode(msgspec.json.decode(body))
    except ValueError, RecursionError:
        return bound
    bound.replies = min(request.prompts * max(request.choices, copies_of(asked.best_of)), CHOICES_MAX)
    bound.output_tokens = _reply_limit(asked, request.format.name, deployments) if request.format.generates else 0
    # In Responses, an object as the prompt names one that is stored.
    if bytes(memoryview(asked.prompt)[:1]) != b"{" and not _BRINGS_MORE_INPUT.search(body):
        # llama.cpp counts a prompt again for each choice.
        copies = request.choices if any(deployment.is_local for deployment in deployments) else 1
        tokens = len(request.original) + TEMPLATE_TOKENS + (TOOL_PREAMBLE_TOKENS if asked.tools else 0)
        bound.input_tokens = min(tokens * copies, TOKENS_MAX)
    bound.quantities = {quantity: None for quantity, pattern in _DEARER_INPUT.items() if pattern.search(body)}
    bound.quantities |= {
        f"output_{each}_tokens": None for each in ("audio", "image") if each in _list(asked.modalities)
    }
    if "web_search_options" in terms:
        bound.quantities["web_searches"] = 1
    _add_tools(bound, asked)
    return bound


def further_models(request: ModelRequest) -> list[str]:
    """Those that may advise the request's own model, or take over from it."""
    if not request.format.bounded:
        return []
    try:
        return _further_models(_decode(request.original))
    except ValueError, RecursionError:
        raise Refusal(400, "invalid_request", "The request's tools or limits cannot be read.") from None


def _reply_limit(asked: _Asked, format: str, deployments: Sequence[Deployment]) -> int | None:
    """The largest limit that is given, if each server honours at least one of them."""
    limits = {name: getattr(asked, name) for name in (*_LLAMA_CPP_LIMITS, "max_output_tokens")}
    limits["num_predict"] = member(asked.options, "num_predict")
    given = {name: limit for name, limit in limits.items() if limit is not None}
    usual = _USUAL_LIMITS.get(format, ())
    honoured = {_OWN_LIMITS.get((each.server_kind or each.provider, format), usual) for each in deployments}
    if any(given.keys().isdisjoint(names) for names in honoured or (usual,)):
        return None
    plain = [limit for limit in map(_plain, given.values()) if limit]
    return max(plain) if len(plain) == len(given) else None


def _add_tools(bound: TokenBound, asked: _Asked) -> None:
    for tool in _list(asked.tools):
        kind = str(member(tool, "type"))
        if quantity := next((quantity for start, quantity in _TOOL_FEES.items() if kind.startswith(start)), None):
            uses, before = _plain(tool.get("max_uses") or asked.max_tool_calls), bound.quantities.get(quantity, 0)
            bound.quantities[quantity] = None if uses is None or before is None else min(uses + before, TOKENS_MAX)
    if models := _further_models(asked):
        bound.advisor_model, *bound.other_advisors = models
    # A model that takes over is billed as an advisor is.
    takeovers = len(_list(asked.fallbacks)) + bool(_list(asked.models))
    if takeovers and (uses := bound.quantities.get("advisor_calls", 0)) is not None:
        bound.quantities["advisor_calls"] = min(uses + takeovers, TOKENS_MAX)


def _further_models(asked: _Asked) -> list[str]:
    advisors = (tool for tool in _list(asked.tools) if str(member(tool, "type")).startswith("advisor"))
    names = (*(member(each, "model") for each in (*advisors, *_list(asked.fallbacks))), *_list(asked.models))
    models = list(dict.fromkeys(filter(None, map(name_in, names))))
    if len(models) > FURTHER_MODELS_MAX:
        raise Refusal(
            400, "invalid_request", f"A request may name {FURTHER_MODELS_MAX} advisors and fallbacks at most."
        )
    return models


def _plain(limit: object) -> int | None:
    """None for what is no plain limit: -1 means no limit to llama.cpp and Ollama."""
    return min(limit, TOKENS_MAX) if type(limit) is int and limit > 0 else None


def _list(value: object) -> list[Any]:
    return value if type(value) is list else []
