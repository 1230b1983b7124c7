"""A continuous-batching server in simulated time, step by step. It shares no code with the product.

Each turn is one decode step for all the replies, and then one chunk of the oldest prompts.
"""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from tests.support.books import call, timing, utc

START = utc("2026-12-01T00:00:00")
CHUNK_TOKENS = 2048
# About an 8B model on an H100.
STEP_S, STEP_S_PER_CALL, CONTEXT_S, TOKEN_S, ATTENTION_S = 0.0065, 15e-6, 52e-9, 26e-6, 1.6e-9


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


@dataclass(eq=False)
class Served:
    clients: Clients
    sent_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # Its tokens so far, of the prompt and of the reply.
    context: int
    first_token_s: float = 0
    ended_s: float = 0
    neighbour_s: float = 0


def serve(*groups, seed=0, slower_by=1, kv_cache_tokens=10**9):
    luck, order = random.Random(seed), itertools.count()
    due = sorted(
        (group.from_s + luck.uniform(0, group.think_s), next(order), group)
        for group in groups
        for _ in range(group.count)
    )
    now_s, waiting, running, served = 0, deque(), [], []

    def about(group):
        return luck.uniform(1 - group.spread, 1 + group.spread)

    while due or waiting or running:
        now_s = now_s if waiting or running else max(now_s, due[0][0])
        while due and due[0][0] <= now_s:
            sent_s, _, group = heapq.heappop(due)
            size = about(group)
            prompt, cached = round(group.prompt_tokens * size), round(group.cached_tokens * size)
            waiting.append(Served(group, sent_s, prompt, cached, round(group.output_tokens * about(group)), cached))
        while waiting and sum(c.prompt_tokens + c.output_tokens for c in (*running, waiting[0])) <= kv_cache_tokens:
            running.append(waiting.popleft())
        turn_s = slower_by * _turn(running)
        now_s += turn_s
        for each in (*running, *waiting):
            each.neighbour_s += turn_s * (len(running) + len(waiting))
        for each in [each for each in running if each.context > each.prompt_tokens]:
            each.first_token_s = each.first_token_s or now_s
            if each.context >= each.prompt_tokens + each.output_tokens:
                each.ended_s = now_s
                running.remove(each)
                served.append(each)
                if (next_s := now_s + each.clients.think_s * about(each.clients)) < each.clients.until_s:
                    heapq.heappush(due, (next_s, next(order), each.clients))
    return served


def _turn(running):
    replies = [each for each in running if each.context > each.prompt_tokens]
    seconds = STEP_S + sum(STEP_S_PER_CALL + CONTEXT_S * each.context for each in replies) if replies else 0
    left = CHUNK_TOKENS
    for each in running:
        if each.context > each.prompt_tokens:
            each.context += 1
        elif left:
            tokens = min(left, each.prompt_tokens - each.context)
            seconds += tokens * (TOKEN_S + ATTENTION_S * (each.context + tokens / 2))
            left -= tokens
            # The last chunk of a prompt gives the first token.
            each.context += tokens + (each.context + tokens == each.prompt_tokens)
    return seconds


def recorded(served, start=START, **about):
    """The events that a proxy would write."""
    for each in served:
        event = call(
            sent_at=start + timedelta(seconds=each.sent_s),
            ended_at=start + timedelta(seconds=each.ended_s),
            input_tokens=each.prompt_tokens,
            cached_tokens=each.cached_tokens,
            output_tokens=each.output_tokens,
            streamed=True,
            **about,
        )
        prompt_s, decode_s = each.first_token_s - each.sent_s, each.ended_s - each.first_token_s
        figures = {"first_token_ms": prompt_s * 1000, "prompt_ms": prompt_s * 1000, "decode_ms": decode_s * 1000}
        figures |= {"prompt_tps": (each.prompt_tokens - each.cached_tokens) / prompt_s, "queued_ms": 0.1}
        figures |= {"decode_tps": (each.output_tokens - 1) / decode_s, "source": "stream"}
        yield from (event, timing(event, concurrency=each.neighbour_s / (prompt_s + decode_s), **figures))


def mixed(seed):
    """Steady chat, and bursts of long prompts that both slow it and raise the concurrency."""
    luck = random.Random(seed)
    chat = Clients(luck.randint(10, 40), luck.uniform(1, 4), 300, 0, 250)
    bursts = (
        Clients(luck.randint(5, 30), 2, luck.randint(3000, 9000), 0, luck.randint(30, 200), from_s=at, until_s=at + 15)
        for at in (luck.uniform(10, 40), luck.uniform(60, 105))
    )
    return serve(chat, *bursts, seed=seed)
