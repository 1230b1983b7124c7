"""The demo's live clients, which call the proxy as any OpenAI client would."""

import asyncio
import contextlib
import random

import aiohttp

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_producers.simulated.fleet import WORKLOADS, DemoWorkload

# Live calls are this much smaller than the history's, so that the pages move while someone watches.
_SCALE = 0.2
_FIRST_PROMPT_TOKENS, _FIRST_REPLY_TOKENS = 200, 20
_AGENTS_PER_WORKLOAD = 3
_THINKING_S = 12


async def call_once(session: aiohttp.ClientSession) -> int:
    """Have each agent make a short call, all at once, and say how many that was."""
    calls = (_call(session, work, _FIRST_PROMPT_TOKENS, _FIRST_REPLY_TOKENS) for work in _agents())
    return len(await asyncio.gather(*calls))


async def keep_calling(session: aiohttp.ClientSession) -> None:
    async def agent(work: DemoWorkload) -> None:
        while True:
            size = _SCALE * random.uniform(0.5, 1.5)
            # A budget may run out, or the proxy be started again. An agent just tries later.
            with contextlib.suppress(FleetmeterError):
                await _call(session, work, int(work.prompt_tokens * size), int(work.reply_tokens * size))
            await asyncio.sleep(random.expovariate(1 / _THINKING_S))

    await asyncio.gather(*map(agent, _agents()))


def _agents() -> list[DemoWorkload]:
    return [work for work in WORKLOADS for _ in range(_AGENTS_PER_WORKLOAD)]


async def _call(session: aiohttp.ClientSession, work: DemoWorkload, prompt_tokens: int, reply_tokens: int) -> None:
    # No two prompts begin alike, or they would look like retries of each other.
    prompt = f"{random.getrandbits(64):x}{' word' * prompt_tokens}"
    chat = {
        "model": work.model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": reply_tokens,
        "stream": True,
    }
    headers = {
        "X-Fleetmeter-Tenant": work.tenant,
        "X-Fleetmeter-Job": work.job,
        "X-Fleetmeter-User": random.choice(work.users),
        "X-Fleetmeter-Tags": f"project={work.project}",
    }
    try:
        async with session.post("/v1/chat/completions", json=chat, headers=headers) as response:
            reply = await response.text()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise FleetmeterError(f"The demo's proxy did not answer a call: {error}") from error
    if not response.ok:
        raise FleetmeterError(f"The demo's proxy answered {response.status}: {reply.strip()}")
