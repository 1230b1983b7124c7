"""How long a simulated model takes. A token is a word."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Annotated

import msgspec
from msgspec import Meta

PREFILL_BATCH_TOKENS = 256
# A timer cannot wait for less, so shorter steps are saved up.
SLEEP_MIN_S = 0.001

Positive = Annotated[int, Meta(gt=0)]
Rate = Annotated[float, Meta(gt=0)]


class ServerProfile(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    models: tuple[str, ...] = ("sim",)
    slots: Positive = 4
    context_window: int = 131_072
    # The speeds of a call that runs alone.
    prompt_tps: Rate = 20_000
    decode_tps: Rate = 2000
    # What each other running call adds to a step's time: 0 is perfect batching, and 1 is none.
    slowdown: float = 0.15
    # How many recent prompts the cache holds. With 0 every retry does its whole prefill again.
    cached_prompts: Annotated[int, Meta(ge=0)] = 16
    # The length of a reply to a request that has no max_tokens.
    reply_tokens: int = 16
    # With this the server is a cloud provider: it has no slots, sends no timings, and answers 429 above so many calls.
    cloud_calls_max: Positive | None = None
    retry_after_s: float | None = None
    api_key: str | None = None


@dataclass
class Generation:
    prompt: list[str]
    reply_tokens: int
    cached_tokens: int = 0
    prompt_ms: float = 0
    decode_ms: float = 0


class Engine:
    def __init__(self, profile: ServerProfile) -> None:
        self.profile = profile
        self.running = 0
        self._slots = asyncio.Semaphore(profile.cloud_calls_max or profile.slots)
        self._cache: deque[list[str]] = deque(maxlen=profile.cached_prompts)

    async def generate(self, generation: Generation) -> AsyncGenerator[str]:
        """Wait for a slot, then yield the reply token by token, filling in `generation`."""
        async with self._slots:
            self.running += 1
            try:
                started = time.monotonic()
                await self._prefill(generation)
                due = decoding = time.monotonic()
                generation.prompt_ms = (decoding - started) * 1000
                for number in range(generation.reply_tokens):
                    if number:
                        due = await self._step(due, 1 / self.profile.decode_tps)
                    generation.decode_ms = (due - decoding) * 1000
                    yield f" word{number}"
            finally:
                self.running -= 1

    async def _prefill(self, generation: Generation) -> None:
        prompt = generation.prompt
        shared = max((_shared_length(prompt, other) for other in self._cache), default=0)
        # As in llama.cpp, even a full hit leaves one token to process.
        generation.cached_tokens = min(shared, len(prompt) - 1)
        # The cache keeps what a cancelled call had processed.
        processed = prompt[: generation.cached_tokens]
        self._cache.append(processed)
        due = time.monotonic()
        while batch := prompt[len(processed) : len(processed) + PREFILL_BATCH_TOKENS]:
            due = await self._step(due, len(batch) / self.profile.prompt_tps)
            processed += batch

    async def _step(self, due: float, alone_s: float) -> float:
        due += alone_s * (1 + self.profile.slowdown * (self.running - 1))
        if (wait_s := due - time.monotonic()) >= SLEEP_MIN_S:
            await asyncio.sleep(wait_s)
        return due


def _shared_length(prompt: list[str], other: list[str]) -> int:
    return sum(takewhile(bool, map(eq, prompt, other, strict=False)))
