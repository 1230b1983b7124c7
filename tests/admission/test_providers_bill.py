"""Clients hang up at any byte, with any options, on a provider that keeps its own bill."""

import asyncio
import json
import random
from decimal import Decimal
from urllib.parse import urlsplit

import pytest

from tests.support.books import price
from tests.support.fleets import budget, remote, statuses
from tests.support.proxies import (
    LAST_EVENTS,
    STREAM,
    WORD,
    ScriptedServer,
    begin,
    chat_reply,
    eventually,
    json_reply,
    stream_reply,
)
from tests.wire.documented import CHAT, MESSAGES, RESPONSES, step
from tests.wire.metered import reply_with

CLIENTS, CALLS_EACH = 8, 25
SEARCH = {"type": "web_search_call", "status": "completed"}
LIMIT_FIELDS = {CHAT: "max_completion_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
PRICES = (
    price(
        provider="cloud",
        model="sim",
        layered=True,
        context_window=20_000,
        per_million_input="4",
        per_million_cached="0.4",
        per_million_cache_write="5",
        per_million_output="20",
        other_rates={"per_million_cache_write_1h": "8", "per_thousand_web_searches": "10"},
        tiers=[{"service_tier": "priority", "multiplier": "2"}, {"region": "us", "multiplier": "1.1"}],
    ),
    price(provider="cloud", model="wise", layered=True, per_million_input="15", per_million_output="75"),
)


def random_request(rng):
    path = rng.choice(list(LIMIT_FIELDS))
    body = {"model": "sim", "stream": rng.random() < 0.7, "seed": rng.random(), "input": "word " * 1000}
    options = {
        CHAT: [{"service_tier": "priority"}, {"n": 3}, {"stream_options": {"include_usage": rng.random() < 0.5}}],
        RESPONSES: [{"service_tier": "priority"}, {"tools": [{"type": "web_search"}], "max_tool_calls": 3}],
        MESSAGES: [
            {"inference_geo": "us"},
            {"cache_control": {"type": "ephemeral", "ttl": "1h"}},
            {"tools": [{"type": "web_search_20250305", "max_uses": 3}]},
        ],
    }
    for option in (*options[path], {LIMIT_FIELDS[path]: rng.randint(100, 5000)}):
        body |= option if rng.random() < 0.5 else {}
    if path == MESSAGES and "inference_geo" not in body and rng.random() < 0.1:
        body["tools"] = [{"type": "advisor_20260301", "model": "wise", "max_uses": 1}]
    return path, body


class Provider(ScriptedServer):
    """It bills a call in full as it arrives, by its own arithmetic, and most of the output is hidden reasoning."""

    def __init__(self):
        super().__init__()
        self.bill, self.reply = [], self._answer

    def _answer(self, received):
        path, body = received.target, json.loads(received.body)
        rng, tool = random.Random(body["seed"]), body.get("tools", [{"type": ""}])[0]["type"]
        fresh, cached, written = rng.randint(1, 300), rng.randint(0, 600), 400 if "cache_control" in body else 0
        output = body.get("n", 1) * rng.randint(50, body.get(LIMIT_FIELDS[path], 5000))
        searches = rng.randint(0, 3) if tool.startswith("web_search") else 0
        micros = fresh * 4 + cached * Decimal("0.4") + written * 8 + output * 20
        micros *= 2 if "service_tier" in body else Decimal("1.1") if "inference_geo" in body else 1
        micros += searches * 10_000 + (900 * 15 + 200 * 75 if tool.startswith("advisor") else 0)
        self.bill.append(micros / 10**6)

        fields = {"service_tier": body.get("service_tier", "default")}
        if path == CHAT:
            details = {"prompt_tokens_details": {"cached_tokens": cached}}
            usage = {"prompt_tokens": fresh + cached, "completion_tokens": output, **details}
            usage = usage if not body["stream"] or body["stream_options"]["include_usage"] else None
        elif path == RESPONSES:
            details = {"input_tokens_details": {"cached_tokens": cached}}
            usage = {"input_tokens": fresh + cached, "output_tokens": output, **details}
            fields["output"] = [SEARCH] * searches
        else:
            fields, advice = {}, step("advisor_message", 900, 200) | {"model": "wise"}
            usage = {
                "input_tokens": fresh,
                "cache_read_input_tokens": cached,
                "cache_creation_input_tokens": written,
                "cache_creation": {"ephemeral_1h_input_tokens": written},
                "output_tokens": output,
                "inference_geo": body.get("inference_geo", "global"),
                "server_tool_use": {"web_search_requests": searches},
                "iterations": [step("message", fresh, output), advice] if tool.startswith("advisor") else None,
            }
        reply = reply_with(path, usage, streamed=body["stream"], text="one two three", **fields)
        if not body["stream"]:
            return json_reply(reply, after=0.02)
        return stream_reply(*(each for event in reply for each in (0.003, event)))


async def call_and_hang_up(proxy, rng):
    path, body = random_request(rng)
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nx-fleetmeter-tenant: acme\r\nconnection: close\r\ncontent-length: {len(content)}"
    request = head.encode() + b"\r\n\r\n" + content
    # While it sends, before the reply, or at any byte of the reply.
    sent_bytes = rng.randrange(len(request)) if rng.random() < 0.05 else len(request)
    read_bytes, wait_s = rng.choice((0, *rng.choices(range(1, 1000), k=3))), rng.uniform(0, 0.03)
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(proxy.url).port)
    writer.write(request[:sent_bytes])
    if not read_bytes or sent_bytes < len(request):
        await asyncio.sleep(wait_s)
    else:
        while read_bytes > 0 and (piece := await reader.read(read_bytes)):
            read_bytes -= len(piece)
    writer.transport.abort()


@pytest.mark.parametrize(("seed", "limit"), [(1, Decimal(10_000)), (2, Decimal(4))])
async def test_the_ledger_equals_the_bill_and_a_budget_is_passed_by_one_call_at_most(seed, limit, fleet):
    async def client(rng):
        for _ in range(CALLS_EACH):
            await call_and_hang_up(proxy, rng)

    await fleet.decide(*PRICES, budget(str(limit)))
    async with Provider() as provider:
        proxy = await fleet.add_proxy(remote(provider))
        await asyncio.gather(*(client(random.Random(f"{seed} {number}")) for number in range(CLIENTS)))
        await eventually(lambda: not proxy._http.tasks)
    fleet.book()
    bill = sum(provider.bill)
    outcomes = dict(fleet.books.rows("SELECT outcome, count(*) FROM calls GROUP BY ALL"))
    print(f"Billed {bill} for {len(provider.bill)} calls: {outcomes}")
    assert fleet.books.value("SELECT sum(cost) FROM calls") == await fleet.balance() == bill
    assert bill - max(provider.bill) < limit
    assert outcomes["cancelled"] > 20 and ("refused" in outcomes) == (limit == 4)


async def test_leaving_at_the_finish_does_not_hide_reasoning_from_a_budget(fleet, server):
    finish, _, done = LAST_EVENTS
    usage = {"prompt_tokens": 10, "completion_tokens": 5020, "completion_tokens_details": {"reasoning_tokens": 5000}}
    server.reply = stream_reply(WORD, finish, 0.05, {"choices": [], "usage": usage}, done)
    await fleet.decide(price(provider="cloud", model="sim", per_million_output="100"), budget("1.00"))
    proxy = await fleet.add_proxy(remote(server))
    for _ in range(20):
        async with await begin(fleet.http, proxy, STREAM, headers={"x-fleetmeter-tenant": "acme"}) as reply:
            await reply.content.readuntil(b'"stop"')
    assert (len(server.received), await fleet.balance()) == (2, Decimal("1.004"))


async def test_a_limit_that_llama_cpp_ignores_lets_no_more_calls_past_a_budget(fleet):
    await fleet.decide(price(model="sim", per_million_output="100000"), budget("5"))
    async with ScriptedServer(gets={"/props": {"total_slots": 4}}) as llama:
        llama.reply = chat_reply(output_tokens=120, after=0.05)
        proxy = await fleet.add_proxy(llama.url)
        assert await statuses(fleet.begin(4, proxy, max_output_tokens=1)) == [200, 402, 402, 402]
    assert await fleet.balance() == 12
