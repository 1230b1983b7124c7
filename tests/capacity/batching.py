"""Clients that wait for each reply, on the simulated batching server."""

import random
from typing import NamedTuple

from tests.support import batching
from tests.support.books import utc

START = utc("2026-12-01T00:00:00")
# About an 8B model on an H100.
H100 = batching.Server(step_s=0.0065, step_s_per_call=15e-6, context_s=52e-9, token_s=26e-6, attention_s=1.6e-9)


class Clients(NamedTuple):
    """Each sends its next call `think_s` after its last reply. Sizes and pauses range `spread` either way."""

    count: int
    think_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    spread: float = 0.5
    from_s: float = 0
    until_s: float = 120


def serve(*groups, seed=0, slower_by=1, kv_cache_tokens=10**9):
    luck, senders = random.Random(seed), {}

    def about(group):
        return luck.uniform(1 - group.spread, 1 + group.spread)

    def send(group, at_s):
        senders[request := batching.Request("acme", at_s, 0, 0)] = group
        return request

    def draw_sizes(request):
        size = about(group := senders[request])
        request.input_tokens = round(group.prompt_tokens * size)
        request.cached_tokens = round(group.cached_tokens * size)
        request.output_tokens = round(group.output_tokens * about(group))

    def next_after(request):
        group = senders.pop(request)
        at_s = request.ended_s + group.think_s * about(group)
        return send(group, at_s) if at_s < group.until_s else None

    first = [send(group, group.from_s + luck.uniform(0, group.think_s)) for group in groups for _ in range(group.count)]
    server = H100._replace(kv_cache_tokens=kv_cache_tokens)
    return batching.serve(first, lambda *_: slower_by, server=server, on_arrival=draw_sizes, next_after=next_after)


def recorded(served, start=START, **about):
    """The events that a proxy would write, with the speeds that it measures."""
    for each in served:
        event, measured = batching.events_of([each], start=start)
        speeds = {
            "prompt_tps": (each.input_tokens - each.cached_tokens) / (each.first_s - each.at_s),
            "decode_tps": (each.output_tokens - 1) / (each.ended_s - each.first_s),
            "concurrency": each.call_seconds / (each.ended_s - each.at_s),
            "queued_ms": 0.1,
        }
        yield from (event | {"streamed": True} | about, measured | speeds)


def mixed(seed):
    """Steady chat, and bursts of long prompts that both slow it and raise the concurrency."""
    luck = random.Random(seed)
    chat = Clients(luck.randint(10, 40), luck.uniform(1, 4), 300, 0, 250)
    bursts = (
        Clients(luck.randint(5, 30), 2, luck.randint(3000, 9000), 0, luck.randint(30, 200), from_s=at, until_s=at + 15)
        for at in (luck.uniform(10, 40), luck.uniform(60, 105))
    )
    return serve(chat, *bursts, seed=seed)
