"""Replies written to the shapes in each provider's source or docs, for the servers that the tests cannot run."""

import json
from typing import NamedTuple

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
DONE = b"data: [DONE]\n\n"


class Documented(NamedTuple):
    path: str
    framing: str
    body: bytes
    # Input, cached, cache-write, output and reasoning tokens.
    counts: tuple


def sse(*events):
    return b"".join(each if isinstance(each, bytes) else b"data: %b\n\n" % json.dumps(each).encode() for each in events)


def streamed(path, counts, *events):
    return Documented(path, "sse", sse(*events), counts)


def whole(path, counts, document):
    return Documented(path, "whole", json.dumps(document).encode(), counts)


def chunk(finish_reason=None, *, usage=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}], "usage": usage}


def chat_usage(prompt_tokens, completion_tokens, **more):
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, **more}


def step(kind, input_tokens, output_tokens):
    return {"type": kind, "input_tokens": input_tokens, "output_tokens": output_tokens}


def message(input_tokens, output_tokens, *steps):
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, "iterations": steps}
    return {"type": "message", "usage": usage}


_RESPONSE_USAGE = {
    "input_tokens": 100,
    "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
    "output_tokens": 50,
    "output_tokens_details": {"reasoning_tokens": 40},
}
_VLLM_CACHE = {"prompt_tokens_details": {"cached_tokens": 64, "created_cache_tokens": 32}}
_VLLM_METRICS = {"queue_time_ms": 5, "time_to_first_token_ms": 50, "generation_time_ms": 90}
_OLLAMA_TIMINGS = {"prompt_n": 100, "prompt_ms": 30, "predicted_n": 9, "predicted_ms": 200}

DOCUMENTED = {
    "openai/chat": streamed(
        CHAT,
        (100, 60, 30, 50, 40),
        chunk(role="assistant", content=""),
        chunk(tool_calls=[{"index": 0, "function": {"name": "look", "arguments": ""}}]),
        chunk("tool_calls"),
        {
            "choices": [],
            "usage": chat_usage(
                100,
                50,
                total_tokens=150,
                prompt_tokens_details={"cached_tokens": 60, "cache_write_tokens": 30},
                completion_tokens_details={"reasoning_tokens": 40},
            ),
        },
        DONE,
    ),
    "openai/responses": streamed(
        RESPONSES,
        (100, 60, 30, 50, 40),
        {"type": "response.created", "response": {"model": "gpt", "status": "in_progress", "usage": None}},
        {"type": "response.reasoning_summary_text.delta", "delta": "Hm"},
        {"type": "response.output_item.added", "item": {"type": "web_search_call"}},
        {"type": "response.output_text.delta", "delta": "Hi"},
        {"type": "response.incomplete", "response": {"error": None, "usage": _RESPONSE_USAGE}},
    ),
    "openai/compaction": whole(
        "/v1/responses/compact", (100, 60, 30, 50, 40), {"object": "response.compaction", "usage": _RESPONSE_USAGE}
    ),
    "gateway/reasoning counted apart": whole(
        CHAT,
        (20, None, None, 65, 60),
        {"usage": chat_usage(20, 5, total_tokens=85, completion_tokens_details={"reasoning_tokens": 60})},
    ),
    "anthropic/running totals": streamed(
        MESSAGES,
        (100, 60, 30, 50, 40),
        {
            "type": "message_start",
            "message": {
                "usage": {
                    "input_tokens": 10,
                    "cache_read_input_tokens": 60,
                    "cache_creation_input_tokens": 30,
                    "output_tokens": 1,
                }
            },
        },
        b'event: ping\ndata: {"type": "ping"}\n\n',
        {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hm"}},
        {"type": "message_delta", "usage": {"output_tokens": 20}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"input_tokens": None, "output_tokens": 50, "output_tokens_details": {"thinking_tokens": 40}},
        },
        {"type": "message_stop"},
    ),
    "anthropic/compaction": whole(
        MESSAGES,
        (9400, None, None, 320, None),
        message(400, 20, step("compaction", 9000, 300), step("message", 400, 20)),
    ),
    "anthropic/advisor": whole(
        MESSAGES,
        (1700, None, None, 100, None),
        message(1700, 100, step("message", 400, 30), step("advisor_message", 800, 1500), step("message", 1300, 70)),
    ),
    "anthropic/fallback in mid-reply": whole(
        MESSAGES,
        (1030, None, None, 230, None),
        message(530, 200, step("message", 500, 30), step("fallback_message", 530, 200)),
    ),
    "anthropic/fallback before any output": whole(
        MESSAGES,
        (500, None, None, 200, None),
        message(500, 200, step("message", 500, 0), step("fallback_message", 500, 200)),
    ),
    "anthropic/no steps": whole(MESSAGES, (7, None, None, 3, None), message(7, 3)),
    "vllm/running counts": streamed(
        CHAT,
        (100, 64, 32, 2, None),
        chunk(role="assistant", usage=chat_usage(100, 0, **_VLLM_CACHE)),
        chunk(reasoning="Hm", usage=chat_usage(100, 1)),
        chunk("stop", content="Hi", usage=chat_usage(100, 2)),
        {"choices": [], "usage": chat_usage(100, 2, **_VLLM_CACHE), "metrics": _VLLM_METRICS},
        DONE,
    ),
    "vllm/running counts, cut before the total": streamed(
        CHAT,
        (100, 64, 32, 1, None),
        chunk(role="assistant", usage=chat_usage(100, 0, **_VLLM_CACHE)),
        chunk("stop", content="Hi", usage=chat_usage(100, 1)),
    ),
    "vllm/rerank": whole("/v1/rerank", (7, None, None, None, None), {"usage": {"prompt_tokens": 7, "total_tokens": 7}}),
    "mlx/chat": streamed(
        CHAT,
        (100, 0, None, 2, None),
        b": keepalive 50/100\n\n",
        chunk(role="assistant", reasoning="Hm"),
        chunk("stop", role="assistant"),
        {
            "object": "chat.completion",
            "choices": [],
            "usage": chat_usage(100, 2, prompt_tokens_details={"cached_tokens": 0}),
        },
        DONE,
    ),
    "lm studio/chat": whole(
        CHAT,
        (20, None, None, 9, None),
        {"usage": chat_usage(20, 9), "stats": {"tokens_per_second": 50.5, "time_to_first_token": 0.1}},
    ),
    "ollama/timings that do not tell a cache hit": streamed(
        CHAT,
        (100, None, None, 9, None),
        chunk("stop"),
        {"choices": [], "usage": chat_usage(100, 9), "timings": _OLLAMA_TIMINGS},
        DONE,
    ),
    "ollama/cache hit": whole(
        "/api/chat",
        (100, 90, None, 9, None),
        {"done": True, "prompt_eval_count": 100, "prompt_eval_cached_count": 90, "eval_count": 9},
    ),
    "ollama/older embeddings": whole("/api/embeddings", (None,) * 5, {"embedding": [0.5]}),
}
