"""Replies that are easy to misprice, from a mock provider through a proxy to the ledger. Costs are worked by hand."""

import asyncio
import contextlib
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from tests.support.books import price
from tests.support.fleets import budget, remote
from tests.support.proxies import LAST_EVENTS, WORD, Reply, eventually, json_reply, stream_reply
from tests.wire.documented import CHAT, MESSAGES, chat_usage, step
from tests.wire.metered import reply_with

FINISH, _, DONE = LAST_EVENTS
GPT_5, SONNET = "gpt-5", "claude-sonnet-4-5-20250929"
MODELS = {
    "openai": [GPT_5, "gpt-audio"],
    "anthropic": [SONNET],
    "deepseek": ["deepseek-flash"],
    "perplexity": ["sonar-deep-research"],
    "azure": ["eu-prod"],
    "cloud": ["sim"],
}
ADOPTED = [
    {"provider": "anthropic", "models": ["claude-sonnet-4-5", "claude-opus-4-8"]},
    {"provider": "azure", "models": ["eu-prod"], "same_as": GPT_5},
    *({"provider": provider, "models": MODELS[provider]} for provider in ("openai", "deepseek", "perplexity")),
]


class Case(NamedTuple):
    model: str
    reply: Reply
    cost: str
    outcome: str = "ok"
    tenant: str = "acme"
    streamed: bool = False


def chat(*tokens, fields=None, after=0, **more):
    return json_reply(
        reply_with(CHAT, chat_usage(*tokens, **more), streamed=False, text="", **fields or {}), after=after
    )


def message(input_tokens, output_tokens, **more):
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, **more}
    return json_reply(reply_with(MESSAGES, usage, streamed=False, text=""))


LATE_USAGE = {"choices": [], "usage": chat_usage(100_000, 20, prompt_tokens_details={"cached_tokens": 99_000})}
OPENING = {"type": "message_start", "message": {"usage": {"input_tokens": 2000, "cache_read_input_tokens": 50_000}}}
CLOSING = {"type": "message_delta", "usage": {"input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 100}}
FOR_AN_HOUR = {"cache_creation_input_tokens": 100_000, "cache_creation": {"ephemeral_1h_input_tokens": 100_000}}
AUDIO = {f"{side}_tokens_details": {"audio_tokens": 10_000} for side in ("prompt", "completion")}
ADVISED = [step("message", 1000, 200), step("advisor_message", 2000, 1000) | {"model": "claude-opus-4-8"}]
ABORTED = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "abort"}]}
CASES = {
    "leaves at the finish": Case(GPT_5, stream_reply(WORD, FINISH, 0.2, LATE_USAGE, DONE), "0.013825", streamed=True),
    "times out": Case(GPT_5, chat(800, 50_000, after=0.3), "0.501", "cancelled"),
    "cache hits apart": Case("sim", chat(17_903, 0, prompt_cache_hit_tokens=17_817), "0.0093385"),
    "zeros at the close": Case(
        SONNET, stream_reply(OPENING, CLOSING, {"type": "message_stop"}), "0.0225", streamed=True
    ),
    # 35 tokens at 5 and 91 at 10.
    "reasoning in the total": Case("sim", chat(35, 12, total_tokens=126), "0.001085"),
    "priority": Case(GPT_5, chat(100_000, 10_000, fields={"service_tier": "priority"}), "0.45"),
    "an hour's cache": Case(SONNET, message(0, 0, **FOR_AN_HOUR), "0.6"),
    "searches": Case(SONNET, message(1000, 200, server_tool_use={"web_search_requests": 5}), "0.056"),
    "audio": Case("gpt-audio", chat(10_000, 10_000, **AUDIO), "0.96"),
    # 0.006 at Sonnet's 3 and 15, and 0.035 at Opus's 5 and 25.
    "advisor": Case(SONNET, message(1000, 200, iterations=ADVISED), "0.041"),
    "dated name": Case(SONNET, message(10_000, 1000), "0.045"),
    "a tenant's input rate": Case(GPT_5, chat(10**6, 10**6), "11", tenant="favoured"),
    "by the hour": Case("deepseek-flash", chat(10**6, 10**6), "0.75"),
    "deployment": Case("eu-prod", chat(10**6, 1000, fields={"model": "gpt-5-2025-08-07"}), "1.26"),
    # A million each of input at 2, output at 8, reasoning at 3 and citations at 2.
    "reasoning's own rate": Case(
        "sonar-deep-research", chat(10**6, 10**6, reasoning_tokens=10**6, citation_tokens=10**6), "15"
    ),
    "aborted": Case("sim", chat(100, 10, fields=ABORTED), "0.0006", "error"),
    "a throttle in a 200": Case("sim", json_reply({"error": {"code": 429}}), "0", "error"),
}


async def play(fleet, proxy, name, case):
    path = MESSAGES if case.model == SONNET else CHAT
    body = {"model": case.model, "messages": [], "max_tokens": 100, "stream": case.streamed}
    headers = {"x-fleetmeter-tenant": case.tenant, "x-fleetmeter-job": name}
    async with fleet.http.post(proxy.url + path, json=body, headers=headers) as reply:
        await (reply.content.readuntil(b'"stop"') if name == "leaves at the finish" else reply.read())


async def test_each_reply_is_in_the_ledger_at_what_the_provider_bills(fleet, server):
    await fleet.decide(
        price(provider="cloud", model="sim", per_million_input=5, per_million_cached="0.5", per_million_output=10),
        price(provider="openai", model=GPT_5, tenant="favoured", layered=True, per_million_input=1),
        budget("1000"),
    )
    for fields in ADOPTED:
        async with fleet.http.post(f"{fleet.url}/v1/prices/adopt", json=fields) as reply:
            assert reply.ok, await reply.text()
    formats = ["chat", "messages"]
    proxy = await fleet.add_proxy(
        *(remote(server, name=name, provider=name, models=MODELS[name], formats=formats) for name in MODELS)
    )
    for number, (name, case) in enumerate(CASES.items(), 1):
        server.reply = case.reply
        client = asyncio.create_task(play(fleet, proxy, name, case))
        if name == "times out":
            await eventually(lambda sent=number: len(server.received) == sent)
            client.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await client
    await eventually(lambda: not proxy._http.tasks)
    fleet.book()

    expected = {name: (Decimal(case.cost), case.outcome) for name, case in CASES.items()}
    at = datetime.fromtimestamp(fleet.books.value("SELECT epoch(ended_at) FROM calls WHERE job = 'by the hour'"), UTC)
    if at.weekday() < 5 and at.hour in (1, 2, 3, 6, 7, 8, 9):
        expected["by the hour"] = Decimal("1.5"), "ok"
    rows = fleet.books.rows("SELECT job, cost, outcome FROM calls")
    assert {job: (cost, outcome) for job, cost, outcome in rows} == expected
    assert fleet.books.rows("SELECT status FROM throttles") == [(429,)]
    assert await fleet.balance() == sum(cost for cost, _ in expected.values()) - 11
