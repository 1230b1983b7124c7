"""A batching server on a clock of its own, which knows the time that each call caused."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

from tests.support.books import call, timing, utc

START = utc("2026-10-01T10:00")
STEP_S, PROMPT_TOKEN_S, CONTEXT_TOKEN_S, CHUNK_TOKENS = 0.01, 4e-5, 6e-8, 2048


@dataclass
class Request:
    tenant: str
    at_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    fields: dict = field(default_factory=dict)
    done: int = 0
    written: int = 0
    taken_up_s: float = 0
    first_s: float = 0
    ended_s: float = 0
    caused_s: float = 0


def mix(chance, seconds=120, from_s=0):
    """Long prompts with short replies, the reverse, and long prompts that are mostly cached."""
    shapes = {"search": (1.0, 6000, 10, 0), "chat": (1.5, 150, 250, 0), "agent": (0.7, 12_000, 80, 0.95)}
    requests = []
    for tenant, (per_s, prompt, reply, cached) in shapes.items():
        for _ in range(int(per_s * seconds)):
            size, length = (round(tokens * chance.uniform(0.4, 1.6)) for tokens in (prompt, reply))
            requests.append(Request(tenant, from_s + chance.uniform(0, seconds), size, length, int(size * cached)))
    return requests


def serve(requests, slowdown=lambda request, now_s: 1):
    """One chunk of one prompt, then one step for all replies, and so on."""
    waiting, running, now_s = sorted(requests, key=lambda request: request.at_s), [], 0.0
    while waiting or running:
        now_s = now_s if running else max(now_s, waiting[0].at_s)
        if waiting and (head := waiting[0]).at_s <= now_s:
            tokens = min(CHUNK_TOKENS, head.input_tokens - head.cached_tokens - head.done)
            head.taken_up_s = head.taken_up_s if head.done else now_s
            head.done += tokens
            head.caused_s += (spent_s := tokens * PROMPT_TOKEN_S * slowdown(head, now_s))
            now_s += spent_s
            if head.cached_tokens + head.done == head.input_tokens:
                head.first_s, head.ended_s, head.written = now_s, now_s, 1
                running.append(waiting.pop(0))
        running = [request for request in running if request.written < request.output_tokens]
        parts = [(STEP_S / len(running) + it.input_tokens * CONTEXT_TOKEN_S) * slowdown(it, now_s) for it in running]
        now_s += sum(parts)
        for request, part_s in zip(running, parts, strict=True):
            request.caused_s, request.written, request.ended_s = request.caused_s + part_s, request.written + 1, now_s
    return requests


def events_of(requests, change=lambda event, measured: None):
    """As the proxy records streams. `change` may edit each call and its timing."""
    events = []
    for request in requests:
        event = call(
            **{name: getattr(request, name) for name in ("tenant", "input_tokens", "cached_tokens", "output_tokens")},
            sent_at=START + timedelta(seconds=request.at_s),
            ended_at=START + timedelta(seconds=request.ended_s),
            **request.fields,
        )
        first_ms, decode_ms = 1000 * (request.first_s - request.at_s), 1000 * (request.ended_s - request.first_s)
        measured = {"first_token_ms": first_ms, "prompt_ms": first_ms, "decode_ms": decode_ms, "source": "stream"}
        change(event, measured)
        events += [event, timing(event, **measured)]
    return events


def true_seconds(requests):
    seconds = Counter()
    for request in requests:
        seconds[request.tenant] += request.caused_s
    return seconds
