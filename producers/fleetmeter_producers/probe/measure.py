"""The steps of a probe. Each is sized from the speeds found so far, so that a slow server takes no longer."""

import asyncio
import contextlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from fleetmeter_core.capacity.simulation import ABANDONED_AT_SHARE
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.capacity import Profile, RetryTrial
from fleetmeter_core.events.fields import TOKENS_MAX
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_core.work import Work, work_of
from fleetmeter_producers.probe.client import Client, Reply
from fleetmeter_producers.probe.prompts import STORY, fresh_prompt
from fleetmeter_producers.probe.speeds import Trial, drags, level_of, rates_of
from fleetmeter_producers.proxy.http.client import reason
from fleetmeter_producers.proxy.upstreams import Server
from fleetmeter_producers.sampler.servers import read_server

# Time is shared out in units: so many for each level of concurrency, for one long prompt, and for all else.
UNITS_PER_LEVEL = 4.5
LONG_PROMPT_UNITS = 5
OTHER_UNITS = 22
TRIES_MAX = 3
WORDS_MIN = 16
# Servers take a slower path for a shorter prompt: llama.cpp on a CPU runs at half its speed under 64 tokens.
LEVEL_WORDS_MIN = 80
# More prompts at once would each be so short that they measured only what a call costs whatever its size.
TIMED_PROMPTS_MAX = 16
REPLY_TOKENS_MIN = 12
REPLY_TOKENS_MAX = 512
# For a server that does not say.
CONTEXT_WINDOW = 4096


@dataclass(frozen=True)
class Limits:
    seconds: float = 60
    concurrency: int = 256
    prompt_tokens: int = 32_768


class Probe:
    """`on_step` is told what begins, and how much of the probe is done."""

    def __init__(
        self, upstream: Upstream, model: str | None, limits: Limits, on_step: Callable[[str, float], None]
    ) -> None:
        self.out_of_time = False
        self._server = Server(upstream, Settings(), on_change=lambda: None)
        self._model, self._limits, self._on_step = model or "", limits, on_step
        self._levels: dict[int, Trial] = {}
        self._long: Trial | None = None
        self._kv_cache_tokens: int | None = None
        self._stall = self._prompt_total_tps = self._overhead_s = 0.0
        self._prompt_tokens_max = 0
        self._retry: RetryTrial | None = None

    async def run(self) -> Profile:
        """What was measured when the time ran out is kept, if that is at least one call's speeds."""
        upstream, limit = self._server.upstream, asyncio.timeout(self._limits.seconds)
        try:
            async with limit:
                await self._discover()
                await self._measure()
        except OSError as error:
            if not limit.expired():
                raise FleetmeterError(f"Cannot probe {upstream.url}: {reason(error)}.") from error
            self.out_of_time = True
        if not self._levels:
            raise FleetmeterError(f"{upstream.url} gave no speeds in {self._limits.seconds:g} s. Raise --seconds.")
        alone = self._levels[1]
        prompt_drag, decode_drag = drags(alone, self._long or alone)
        rates = rates_of(alone, prompt_drag, decode_drag)
        return Profile(
            model=self._model,
            hardware=upstream.hardware,
            quantization=upstream.quantization or self._server.findings.quantization(self._model),
            node=upstream.node,
            levels=tuple(level_of(count, trial, rates) for count, trial in self._levels.items()),
            prompt_tokens_max=self._prompt_tokens_max,
            prompt_drag=prompt_drag,
            decode_drag=decode_drag,
            prefill_stall=self._stall,
            retry=self._retry,
            kv_cache_tokens=self._kv_cache_tokens,
            gpus=upstream.gpus,
        )

    async def _discover(self) -> None:
        server = self._server
        # Asking only logs why a server is down. Connecting raises it.
        (await server.destination.origin.connect()).transport.abort()
        if asking := server.ask():
            await asking
        if not server.up:
            raise ConnectionError("it does not say what it serves")
        deployments = server.models.values()
        named = [
            deployment.model
            for deployment in deployments
            if not self._model or self._model in (deployment.model, *deployment.aliases)
        ]
        if len(named) != 1 and (deployments or not self._model):
            listed = ", ".join(map(repr, list(server.models)[:10])) or "no model"
            raise FleetmeterError(f"{server.upstream.url} lists {listed}. Choose one with --model.")
        self._model = named[0] if named else self._model
        self._client = Client(server, self._model)
        with contextlib.suppress(OSError):
            for reading in await asyncio.to_thread(read_server, server.upstream):
                self._kv_cache_tokens = min(round(reading.gauges.get("kv_cache_tokens", 0)), TOKENS_MAX) or None

    async def _measure(self) -> None:
        most = min(self._server.findings.slots or self._limits.concurrency, self._limits.concurrency)
        counts = [2**power for power in range(1, (most - 1).bit_length())] + [most] * (most > 1)
        units = OTHER_UNITS + UNITS_PER_LEVEL * (1 + len(counts))
        self._unit_s = self._limits.seconds / units
        self._on_step("Warming up", 0)
        long_words = await self._calibrate()
        self._words = max(long_words // LONG_PROMPT_UNITS, min(LEVEL_WORDS_MIN, long_words))
        self._on_step("One call at a time", 2 / units)
        await self._level(1)
        self._on_step("A long prompt", (2 + UNITS_PER_LEVEL) / units)
        cold = await self._long_prompt(long_words)
        self._on_step("A retry after a cancelled prompt", (3 + UNITS_PER_LEVEL + LONG_PROMPT_UNITS) / units)
        await self._retry_after_cancel(long_words, cold)
        for index, count in enumerate(counts):
            self._on_step(f"{count} calls at once", 1 - (len(counts) - index) * UNITS_PER_LEVEL / units)
            if not await self._level(count):
                break
            if count == 2:
                await self._prompt_beside_reply()

    async def _calibrate(self) -> int:
        """Return the words in a long prompt."""
        # The first call may load the model. The second then costs only what every call does.
        await self._client.call(STORY, 1)
        [warm] = await self._timed_replies([STORY], REPLY_TOKENS_MIN)
        self._overhead_s, self._decode_guess_tps = warm.first_token_s, _decode_tps([warm])
        window = self._server.findings.context_window(self._model) or CONTEXT_WINDOW
        self._reply_tokens_max = max(
            min(REPLY_TOKENS_MAX, window // 8, self._limits.prompt_tokens // 4), REPLY_TOKENS_MIN
        )
        tokens_max = min(self._limits.prompt_tokens, 0.9 * window - self._reply_tokens_max)
        words = max(min(LEVEL_WORDS_MIN, int(tokens_max) // 4), WORDS_MIN)
        while True:
            reply = await self._client.call(fresh_prompt(words), 1)
            words_max = words * (tokens_max - warm.prompt_tokens) / max(reply.prompt_tokens - warm.prompt_tokens, 1)
            if reply.first_token_s - self._overhead_s > self._unit_s / 3 or 4 * words > words_max:
                fitting = words * LONG_PROMPT_UNITS * self._unit_s / self._net_s(reply.first_token_s)
                return max(int(min(fitting, words_max)), WORDS_MIN)
            words *= 4

    async def _level(self, count: int) -> bool:
        """Return whether the server ran that many at once."""
        words = max(2 * self._words // max(count, 2), min(LEVEL_WORDS_MIN, self._words))
        tokens = seconds = 0.0
        for _ in range(2 if count == 1 else 1):
            prompts = [fresh_prompt(words) for _ in range(count)]
            replies = await self._client.together(prompts, 1)
            tokens += sum(reply.uncached_tokens for reply in replies)
            seconds += self._net_s(max(reply.ended_at for reply in replies) - replies[0].sent_at)
        # The cache now holds these prompts, so the replies begin together, and with a real context behind them.
        replies = await self._timed_replies(prompts, self._reply_tokens(2 * self._unit_s / count))
        first_end = min(reply.meter.last_output_at for reply in replies)
        running = [reply for reply in replies if reply.meter.first_output_at < first_end] or replies[:1]
        if len(running) > max(self._levels, default=0):
            if count <= TIMED_PROMPTS_MAX:
                self._prompt_total_tps = tokens / seconds
            # The replies that began first stood still while the server took in the other calls.
            latest = sorted(running, key=lambda reply: (bool(reply.decode_tps), reply.meter.first_output_at))
            decode_tps = _decode_tps(latest[-max(len(latest) // 8, 2) :])
            trial = Trial(_cold_work(running[0]), self._prompt_total_tps / len(running), decode_tps)
            self._levels[len(running)] = trial
            self._decode_guess_tps = trial.decode_tps * len(running)
            self._prompt_tokens_max = max(self._prompt_tokens_max, running[0].prompt_tokens)
        return len(running) == count

    async def _long_prompt(self, words: int) -> Reply:
        reply = await self._client.call(fresh_prompt(words), self._reply_tokens(self._unit_s))
        self._prompt_tokens_max = max(self._prompt_tokens_max, reply.prompt_tokens)
        prompt_tps = reply.uncached_tokens / self._net_s(reply.first_token_s)
        self._long = Trial(_cold_work(reply), prompt_tps, reply.decode_tps or self._levels[1].decode_tps)
        return reply

    async def _retry_after_cancel(self, words: int, cold: Reply) -> None:
        prompt = fresh_prompt(words)
        async with self._client.started(prompt, 1):
            await asyncio.sleep(ABANDONED_AT_SHARE * cold.first_token_s)
        retry = await self._client.call(prompt, 1)
        ratio = retry.first_token_s / cold.first_token_s
        estimated = retry.meter.reading.cached_tokens is None
        self._retry = RetryTrial(
            prompt_tokens=retry.prompt_tokens,
            reprocessed_tokens=round(retry.prompt_tokens * min(ratio, 1)) if estimated else retry.uncached_tokens,
            estimated=estimated,
            cost_ratio=round(min(ratio, 1000), 3),
        )

    async def _prompt_beside_reply(self) -> None:
        async with self._client.started(STORY, self._reply_tokens_max) as neighbour:
            await neighbour.began.wait()
            outputs_before, sent_at = neighbour.meter.reading.outputs, monotonic()
            async with self._client.started(fresh_prompt(self._words), 1) as prompt:
                # The neighbour can only be watched while it lasts.
                ends = [asyncio.create_task(reply.wait()) for reply in (prompt, neighbour)]
                try:
                    await next(asyncio.as_completed(ends))
                finally:
                    for end in ends:
                        end.cancel()
                tps = (neighbour.meter.reading.outputs - outputs_before) / (monotonic() - sent_at)
        self._stall = round(max(1 - tps / self._levels[2].decode_tps, 0), 3)

    async def _timed_replies(self, prompts: list[str], tokens: int) -> list[Reply]:
        """A model that may stop when it likes sometimes stops at once, and is then asked again."""
        for _ in range(TRIES_MAX):
            replies = await self._client.together(prompts, tokens)
            if all(reply.decode_tps for reply in replies):
                break
        return replies

    def _reply_tokens(self, seconds: float) -> int:
        return min(max(int(seconds * self._decode_guess_tps), REPLY_TOKENS_MIN), self._reply_tokens_max)

    def _net_s(self, seconds: float) -> float:
        """Less what a call costs whatever its prompt."""
        return max(seconds - self._overhead_s, seconds / 2)


def _decode_tps(replies: list[Reply]) -> float:
    speeds = [speed for reply in replies if (speed := reply.decode_tps)]
    if not speeds:
        raise FleetmeterError("The server's replies are too short to time, or come without their token counts.")
    return statistics.median(speeds)


def _cold_work(reply: Reply) -> Work:
    """What that call causes if the cache has none of it."""
    return work_of(max(reply.prompt_tokens, 1), 0, max(reply.meter.reading.outputs, 2))
