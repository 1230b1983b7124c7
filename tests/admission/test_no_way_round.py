"""Ways in which a client, or its team's admin, might get more than a budget or a limit allows."""

import asyncio
from decimal import Decimal

import pytest

from fleetmeter_warehouse.reports.budgets import booked_budget_rows
from tests.support.books import price
from tests.support.fleets import budget, remote, statuses
from tests.support.proxies import LAST_EVENTS, STREAM, ScriptedServer, begin, eventually, json_reply, stream_reply
from tests.wire.documented import CHAT, chunk
from tests.wire.metered import reply_with

# The mock's usual reply has five tokens, so it costs 0.05.
PRICE = price(provider="cloud", model="sim", layered=True, per_million_input="0", per_million_output="10000")


def five_tokens(usage=None, **fields):
    usage = {"prompt_tokens": 10, "completion_tokens": 5} | (usage or {})
    return json_reply(reply_with(CHAT, usage, streamed=False, **fields))


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(five_tokens(service_tier="scale"), id="tier"),
        pytest.param(five_tokens({"inference_geo": "eu"}), id="region"),
        pytest.param(five_tokens({"num_search_queries": 1}), id="tool"),
        pytest.param(five_tokens({"completion_tokens_details": {"audio_tokens": 4}}), id="audio"),
        pytest.param(five_tokens(model="sim-2"), id="an alias of a listed model that has no price"),
    ],
)
async def test_a_call_that_its_reply_leaves_unpriced_counts_what_can_be_priced_of_it(reply, fleet):
    await fleet.decide(PRICE, budget("0.12"))
    async with ScriptedServer(models=["sim-2"]) as server:
        server.reply = reply
        proxy = await fleet.add_proxy(remote(server))
        assert await statuses(fleet.begin(5, proxy)) == [200, 200, 200, 402, 402]
        fleet.book()
        assert fleet.books.value("SELECT count(*) FROM calls WHERE cost IS NULL") == 3
        await fleet.stop_coordinator()
        await fleet.start_coordinator()
        assert await fleet.balance() == Decimal("0.15")
    await fleet.decide(PRICE | {"id": "dearer", "per_million_output": "20000"})
    assert await fleet.balance() == Decimal("0.3")
    rows = booked_budget_rows(fleet.books.snapshot(), proxy.admission.link.policy.budgets)
    assert rows["spent"].to_pylist() == [Decimal("0.3")]


async def test_a_client_that_stops_reading_until_the_time_limit_does_not_hide_the_usage(fleet, server):
    finish, _, done = LAST_EVENTS
    usage = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 9_000_000}}
    server.reply = stream_reply(*[chunk(content="word " * 200_000)] * 16, 0.6, finish, usage, done)
    await fleet.decide(PRICE)
    proxy = await fleet.add_proxy(remote(server, call_timeout_s=2))
    async with await begin(fleet.http, proxy, STREAM):
        await eventually(lambda: not proxy._http.tasks)
    fleet.book()
    assert fleet.books.rows("SELECT output_tokens, tokens_estimated FROM calls") == [(9_000_000, False)]


@pytest.mark.parametrize(
    "asked",
    [
        {"tools": [{"type": "advisor_20260301", "model": "sim"}], "fallbacks": [{"model": "grand"}]},
        {"fallbacks": [{"model": "sim"}, {"model": "grand"}]},
        {"tools": [{"type": "advisor_20260301", "model": "grand"}]},
        {"models": ["sim", "grand"]},
    ],
)
async def test_an_advisor_or_a_fallback_needs_a_price_and_a_place_on_the_list_of_models(asked, fleet, server):
    await fleet.decide(PRICE, budget("5"), {"type": "tenant_limits", "tenant": "listed", "models": ["sim"]})
    proxy = await fleet.add_proxy(remote(server))
    refusals = [
        (await fleet.chat(proxy, tenant=tenant, **asked)).body["error"]["code"] for tenant in ("acme", "listed")
    ]
    assert refusals == ["model_not_priced", "model_not_allowed"]
    assert (await fleet.chat(proxy, tenant="listed", models=["sim"])).status == 200


@pytest.fixture
async def ask(fleet, monkeypatch):
    """Sends a change to the API, by default with an admin's key."""
    admin = await fleet.key("admin")
    monkeypatch.setenv("FLEETMETER_NODE_KEY", await fleet.key("node"))

    async def send(route, key=None, **fields):
        method, path = route.split()
        headers = {"Authorization": f"Bearer {key['secret'] if key else admin}"}
        async with fleet.http.request(method, fleet.url + path, json=fields or None, headers=headers) as reply:
            assert reply.ok, await reply.text()
            return await reply.json()

    return send


@pytest.mark.parametrize("held_by", ["the key", "its team's admin", "its user"])
async def test_neither_a_rotation_nor_a_new_key_starts_a_budget_again(held_by, ask, fleet, server):
    await fleet.decide(PRICE)
    proxy = await fleet.add_proxy(remote(server))
    lead = await ask("POST /v1/keys", tenant="acme", role="tenant-admin", user="kim")
    first = await ask("POST /v1/keys", lead)
    holders = {"the key": {"key_id": first["id"]}, "its team's admin": {"key_id": lead["id"]}}
    await ask("PUT /v1/budgets", tenant="acme", limit="0.1", **holders.get(held_by, {"user": "kim"}))
    assert (await fleet.chat(proxy, key=first["secret"])).status == 200
    fleet.book()
    lead = await ask(f"POST /v1/keys/{lead['id']}/rotate", lead, overlap="0s")
    second = await ask(f"POST /v1/keys/{first['id']}/rotate", lead)
    another = await ask("POST /v1/keys", lead, name="another")
    assert await statuses(task for key in (first, second) for task in fleet.begin(1, proxy, key=key["secret"])) == [
        200,
        402,
    ]
    assert (await fleet.chat(proxy, key=another["secret"])).status == (200 if held_by == "the key" else 402)
    fleet.book()
    await fleet.stop_coordinator()
    await fleet.start_coordinator()
    assert Decimal((await ask("GET /v1/budgets"))["data"][0]["spent"]) == Decimal("0.1")


async def test_a_team_admins_keys_share_its_limits_and_a_rotated_key_its_own(ask, fleet, server):
    proxy = await fleet.add_proxy(remote(server))
    lead = await ask("POST /v1/keys", tenant="acme", role="tenant-admin", rpm=3)
    first, another = await asyncio.gather(ask("POST /v1/keys", lead, rpm=1), ask("POST /v1/keys", lead))
    assert (await fleet.chat(proxy, key=first["secret"])).status == 200
    second = await ask(f"POST /v1/keys/{first['id']}/rotate", lead)
    assert "limit of 1 requests" in (await fleet.chat(proxy, key=second["secret"])).message
    await ask(f"DELETE /v1/keys/{lead['id']}")
    assert await statuses(fleet.begin(3, proxy, key=another["secret"])) == [200, 200, 429]
