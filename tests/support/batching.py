"""A continuous-batching server in simulated time, which knows what each call caused. It uses no product code.

Each turn is one decode step for all the replies, and one chunk of the oldest prompts.
"""

import heapq
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from tests.support.books import call, timing, utc

START = utc("2026-10-01T10:00")
CHUNK_TOKENS = 2048


class Server(NamedTuple):
    # A decode step, what each reply adds to it, and what each token of a reply's context does.
    step_s: float = 0.01
    step_s_per_call: float = 0
    context_s: float = 6e-8
    # A token of a prompt, and what each token before it adds.
    token_s: float = 4e-5
    attention_s: float = 0
    kv_cache_tokens: int = 10**9


@dataclass(eq=False)
class Request:
    tenant: str
    at_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    fields: dict = field(default_factory=dict)
    # Its tokens so far, of the prompt's uncached part and of the reply.
    read: int = 0
    written: int = 0
    taken_up_s: float = 0
    first_s: float = 0
    ended_s: float = 0
    caused_s: float = 0
    # The seconds of all calls on the server, itself included, while it was there.
    call_seconds: float = 0

    def __lt__(self, other):
        return self.at_s < other.at_s


def mix(chance, seconds=120, from_s=0):
    """Long prompts with short replies, the reverse, and long prompts that are mostly cached."""
    shapes = {"search": (1.0, 6000, 10, 0), "chat": (1.5, 150, 250, 0), "agent": (0.7, 12_000, 80, 0.95)}
    requests = []
    for tenant, (per_s, prompt, reply, cached) in shapes.items():
        for _ in range(int(per_s * seconds)):
            size, length = (round(tokens * chance.uniform(0.4, 1.6)) for tokens in (prompt, reply))
            requests.append(Request(tenant, from_s + chance.uniform(0, seconds), size, length, int(size * cached)))
    return requests


def serve(
    requests, slowdown=lambda request, now_s: 1, *, server=None, on_arrival=None, next_after=lambda request: None
):
    """Return the requests in the order of their ends. `next_after` may give one more, which a reply has led to."""
    server, due = server or Server(), sorted(requests)
    now_s, waiting, running, served = 0, deque(), [], []
    while due or waiting or running:
        now_s = now_s if waiting or running else max(now_s, due[0].at_s)
        while due and due[0].at_s <= now_s:
            waiting.append(heapq.heappop(due))
            if on_arrival:
                on_arrival(waiting[-1])
        while waiting and _tokens_held([*running, waiting[0]]) <= server.kv_cache_tokens:
            running.append(waiting.popleft())
        turn_s = _turn(running, server, slowdown, now_s)
        now_s += turn_s
        for each in (*running, *waiting):
            each.call_seconds += turn_s * (len(running) + len(waiting))
        for each in [each for each in running if each.written]:
            each.first_s = each.first_s or now_s
            if each.written >= each.output_tokens:
                each.ended_s = now_s
                running.remove(each)
                served.append(each)
                if following := next_after(each):
                    heapq.heappush(due, following)
    return served


def _tokens_held(requests):
    return sum(each.input_tokens + each.output_tokens for each in requests)


def _turn(running, server, slowdown, now_s):
    replies, left, turn_s = sum(each.written > 0 for each in running), CHUNK_TOKENS, 0
    for each in running:
        pace, context = slowdown(each, now_s), each.cached_tokens + each.read + each.written
        if each.written:
            seconds = server.step_s / replies + server.step_s_per_call + server.context_s * context
            each.written += 1
        elif left:
            tokens = min(left, each.input_tokens - context)
            seconds = tokens * (server.token_s + server.attention_s * (context + tokens / 2))
            each.taken_up_s = each.taken_up_s if each.read else now_s
            each.read, left = each.read + tokens, left - tokens
            # The last chunk of a prompt gives the first token.
            each.written = int(context + tokens == each.input_tokens)
        else:
            continue
        each.caused_s += pace * seconds
        turn_s += pace * seconds
    return turn_s


def events_of(requests, change=lambda event, measured: None, start=START):
    """As the proxy records streams. `change` may edit each call and its timing."""
    events = []
    for request in requests:
        event = call(
            **{name: getattr(request, name) for name in ("tenant", "input_tokens", "cached_tokens", "output_tokens")},
            sent_at=start + timedelta(seconds=request.at_s),
            ended_at=start + timedelta(seconds=request.ended_s),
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
