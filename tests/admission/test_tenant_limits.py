"""Lists of models, rate limits and expiry, through real proxies and the SDKs."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import anthropic
import openai
import pytest

from fleetmeter_core.events.admission import KeyRevocation
from fleetmeter_core.limiter import BURST_S
from fleetmeter_core.permits import PERMITS_PATH
from fleetmeter_core.policy import policy_of
from fleetmeter_producers.proxy.admission import rate_limits
from tests.support.books import mint_key
from tests.support.fleets import remote, statuses
from tests.support.proxies import CHAT, ScriptedServer, chat_reply, eventually, json_reply, vllm


@pytest.fixture(autouse=True)
def patient_proxies(monkeypatch):
    monkeypatch.setattr(rate_limits, "ANSWER_TIMEOUT_S", 30)
    monkeypatch.setattr(rate_limits, "HEARTBEAT_INTERVAL_S", 0.05)


def limits(tenant="acme", **fields):
    return {"type": "tenant_limits", "tenant": tenant, **fields}


@pytest.fixture
async def key(fleet, monkeypatch):
    async def make(role="tenant", **fields):
        event, secret = mint_key(role, **{"tenant": "acme"} | fields)
        await fleet.decide(event)
        return secret

    monkeypatch.setenv("FLEETMETER_NODE_KEY", await fleet.key("node"))
    return make


async def listed(proxy, secret):
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key=secret) as client:
        return sorted(model.id for model in (await client.models.list()).data)


async def test_requests_a_minute_hold_over_three_proxies_a_restart_and_a_change(fleet, server):
    await fleet.decide(limits(rpm=10))
    proxies = [await fleet.add_proxy(remote(server)) for _ in range(3)]
    assert await statuses([task for proxy in proxies for task in fleet.begin(20, proxy)]) == [200] * 10 + [429] * 50
    assert (await fleet.chat(proxies[0], tenant="other")).status == 200

    books = [proxy.admission.rate_limits.book for proxy in proxies]
    await fleet.stop_coordinator()
    await eventually(lambda: all(book.alone for book in books))
    await fleet.start_coordinator()
    await eventually(lambda: not any(book.alone or book.has_news for book in books))
    await fleet.decide(limits(rpm=12))
    assert await statuses([task for proxy in proxies for task in fleet.begin(2, proxy)]) == [200] * 2 + [429] * 4


async def test_a_burst_waits_its_turn_and_that_is_queue_time(fleet, server):
    await fleet.decide(limits(rpm=100))
    proxy = await fleet.add_proxy(remote(server))
    usage = fleet.app.state.coordinator.limiter._limiter._usages
    await fleet.chat(proxy)
    usage["Tenant acme"].paced_until = time.monotonic() + BURST_S + 1
    assert (await fleet.chat(proxy)).status == 200
    assert (await proxy.recorded(2))[1]["queued_ms"] > 300


async def test_a_proxy_holds_a_limit_with_no_coordinator(fleet, server):
    await fleet.decide(limits(rpm=3))
    proxy = await fleet.add_proxy(remote(server))
    await fleet.stop_coordinator()
    assert await statuses(fleet.begin(5, proxy)) == [200] * 3 + [429] * 2


async def test_the_sdks_read_the_refusal(fleet, key, server):
    secret = await key(rpm=1, tpm=5000)
    proxy = await fleet.add_proxy(remote(server))
    async with (
        openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key=secret, max_retries=0) as gpt,
        anthropic.AsyncAnthropic(base_url=proxy.url, api_key=secret, max_retries=0) as claude,
    ):
        await gpt.chat.completions.create(**CHAT)
        with pytest.raises(openai.RateLimitError, match=r"Key fm_\w+ is at its limit of 1 requests a minute") as first:
            await gpt.chat.completions.create(**CHAT, stream=True)
        with pytest.raises(anthropic.RateLimitError) as second:
            await claude.messages.create(**CHAT, max_tokens=5)
    assert (first.value.code, second.value.body["error"]["type"]) == ("rate_limit_exceeded", "rate_limit_error")
    headers = first.value.response.headers
    # The SDKs do not wait for longer than a minute.
    assert 0 < float(headers["retry-after-ms"]) / 1000 <= int(headers["retry-after"]) <= 60
    counts = [headers[f"x-ratelimit-{part}-{of}"] for of in ("requests", "tokens") for part in ("limit", "remaining")]
    assert counts == ["1", "0", "5000", "4985"]
    reset = datetime.fromisoformat(second.value.response.headers["anthropic-ratelimit-requests-reset"])
    assert timedelta(0) < reset - datetime.now(UTC) <= timedelta(seconds=60)
    assert [(call["outcome"], call["status"]) for call in await proxy.recorded(3)][1:] == [("refused", 429)] * 2


async def test_both_sdks_wait_as_told_and_get_through(fleet, server):
    await fleet.decide(limits("default", concurrency=1))
    proxy = await fleet.add_proxy(remote(server))
    server.replies = [chat_reply(after=(answer := asyncio.Event()))]
    [running] = fleet.begin(1, proxy, tenant="default")
    await eventually(lambda: server.in_flight)
    async with (
        openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=5) as gpt,
        anthropic.AsyncAnthropic(base_url=proxy.url, api_key="none", max_retries=5) as claude,
    ):
        calls = asyncio.gather(
            gpt.chat.completions.with_raw_response.create(**CHAT),
            claude.messages.with_raw_response.create(**CHAT, max_tokens=5),
        )
        await proxy.recorded(2)
        answer.set()
        assert all(reply.retries_taken for reply in await calls)
    assert ((await running).status, server.in_flight_max) == (200, 1)


async def test_a_prompt_that_can_never_fit_is_not_retried(fleet, server):
    await fleet.decide(limits("default", tpm=100))
    proxy = await fleet.add_proxy(remote(server))
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="none") as gpt:
        with pytest.raises(openai.RateLimitError, match="Shorten it"):
            await gpt.chat.completions.create(model="sim", messages=[{"role": "user", "content": "word " * 500}])
    assert (len(await proxy.recorded()), server.received) == (1, [])


async def test_one_call_at_once_may_hop_between_proxies_and_a_hang_up_frees_its_place(fleet, server):
    await fleet.decide(limits(concurrency=1))
    proxies = [await fleet.add_proxy(remote(server)) for _ in range(2)]
    assert [(await fleet.chat(proxies[number % 2])).status for number in range(10)] == [200] * 10
    async with ScriptedServer(chat_reply(after=asyncio.Event()), models=["slow"]) as slow:
        third = await fleet.add_proxy(slow.url)
        [running] = fleet.begin(1, third, model="slow")
        await eventually(lambda: slow.in_flight)
        assert "1 calls at once" in (await fleet.chat(proxies[0])).message
        running.cancel()
        await eventually(lambda: not third.admission.rate_limits.book.limiter.running)
        assert (await fleet.chat(proxies[0])).status == 200


async def test_a_forwarded_call_counts_once_and_with_its_real_tokens(fleet, server):
    await fleet.decide(limits(rpm=3, tpm=1000))
    server.reply = chat_reply(100, 400)
    async with ScriptedServer(models=["other"]) as other:
        await fleet.add_proxy(server.url)
        front = await fleet.add_proxy(other.url)
        assert [(await fleet.chat(front, max_tokens=1)).status for _ in range(2)] == [200, 200]
        usage = fleet.app.state.coordinator.limiter._limiter._usages["Tenant acme"]
        await eventually(lambda: usage.tokens._total == 1000)
        assert "1,000 tokens a minute" in (await fleet.chat(front)).message


async def test_only_a_limited_caller_costs_a_round_trip(fleet, key, server, monkeypatch):
    async def post(path, message, *rest, **options):
        asked.extend(permit.key_id for permit in (message.asked if path == PERMITS_PATH else ()))
        return await real_post(path, message, *rest, **options)

    secrets = [await key(tenant="free"), await key(models=("sim",)), await key(rpm=5)]
    proxy = await fleet.add_proxy(remote(server))
    asked, real_post = [], proxy.admission.link.post
    monkeypatch.setattr(proxy.admission.link, "post", post)
    assert [(await fleet.chat(proxy, key=secret)).status for secret in secrets] == [200] * 3
    assert asked == [secrets[2][:13]]


async def test_a_caller_sees_and_gets_only_what_both_lists_have(fleet, key):
    await fleet.decide(limits(models=["gpt-5*", "odd[1m]"], rpm=3))
    wide, narrow = await key(), await key(models=("gpt-5-mini", "o3"))
    async with ScriptedServer(models=["gpt-5", "gpt-5-mini", "o3", "odd[1m]", "odd1"]) as server:
        proxy = await fleet.add_proxy(remote(server))
        assert await listed(proxy, wide) == ["gpt-5", "gpt-5-mini", "odd[1m]"]
        assert await listed(proxy, narrow) == ["gpt-5-mini"]
        names = ("o3", "gpt-5", "unlisted", "gpt-5-mini")
        answers = [await fleet.chat(proxy, key=narrow, model=name) for name in names]
        assert [answer.status for answer in answers] == [403, 403, 403, 200]
        assert answers[0].message == "Tenant acme may not use the model 'o3'. Allowed: gpt-5*, odd[1m]."
        counting = fleet.http.post(f"{proxy.url}/tokenize", json={"model": "o3"}, headers={"x-api-key": narrow})
        async with counting as reply:
            assert (reply.status, len(server.received)) == (403, 1)


async def test_a_listed_name_cannot_reach_another_model_on_a_local_server(fleet):
    await fleet.decide(limits(models=["small*"]))
    async with ScriptedServer(models=["small", "large"]) as server:
        proxy = await fleet.add_proxy(server.url)
        assert [(await fleet.chat(proxy, model=name)).status for name in ("small", "small-made-up")] == [200, 403]


async def test_an_adapter_and_its_base_are_allowed_apart(fleet, key):
    base, tuned = await key(models=("sim",)), await key(models=("tuned",))
    async with vllm({"id": "tuned", "root": "/adapters/tuned", "parent": "sim"}) as server:
        proxy = await fleet.add_proxy(server.url)
        assert (await listed(proxy, base), await listed(proxy, tuned)) == (["sim"], ["tuned"])
        calls = [fleet.chat(proxy, key=secret, model=name) for secret in (base, tuned) for name in ("sim", "tuned")]
        assert [answer.status for answer in await asyncio.gather(*calls)] == [200, 403, 403, 200]


async def test_a_key_stops_when_it_expires_or_its_overlap_ends_with_no_word_from_anyone(
    fleet, key, server, monkeypatch
):
    soon = datetime.now(UTC) + timedelta(hours=1)
    expiring, rotated = await key(expires_at=soon), await key()
    admin = await key("admin", tenant=None, expires_at=soon)
    await fleet.decide(KeyRevocation(key_id=rotated[:13], effective_at=soon))
    proxy = await fleet.add_proxy(remote(server))

    async def all_statuses():
        async with fleet.http.get(f"{fleet.url}/v1/nodes", headers={"x-api-key": admin}) as reply:
            return [reply.status, *[(await fleet.chat(proxy, key=secret)).status for secret in (expiring, rotated)]]

    assert await all_statuses() == [200] * 3
    monkeypatch.setattr("fleetmeter_core.policy.fleet_clock", SimpleNamespace(now=lambda: soon))
    assert await all_statuses() == [401] * 3
    assert "expired" in (await fleet.chat(proxy, key=expiring)).message
    # A proxy of an earlier release reads only these.
    assert [holder.role for holder in policy_of(fleet.books.snapshot()).holders_by_digest.values()] == ["node"]


TOO_LARGE = "Request too large for sim on tokens per min (TPM): Limit 30000, Requested 31538."
OVER_LIMIT = "This request would exceed the rate limit for your organization of 2,000 input tokens per minute."


@pytest.mark.parametrize(
    ("message", "headers", "words", "served_before", "cap"),
    [
        pytest.param(TOO_LARGE, {}, 1, 0, 16, id="OpenAI says so"),
        pytest.param(OVER_LIMIT, {}, 3000, 0, 16, id="over the limit in Anthropic's message"),
        pytest.param("Slow down.", {"x-ratelimit-limit-tokens": "2000"}, 3000, 0, 16, id="over the limit in a header"),
        pytest.param("Slow down.", {}, 3000, 1, 16, id="far larger than those that get through"),
        pytest.param(OVER_LIMIT, {}, 1, 1, 11, id="a usual request's 429 cuts"),
        pytest.param("Slow down.", {}, 3000, 0, 11, id="and so does one with nothing to go by"),
    ],
)
async def test_a_429_that_a_request_earned_by_its_size_harms_nobody(
    fleet, server, message, headers, words, served_before, cap
):
    proxy = await fleet.add_proxy(remote(server))
    await statuses(fleet.begin(served_before, proxy))
    server.reply = json_reply({"error": {"message": message}}, status=429, headers=headers | {"retry-after": "60"})
    for _ in range(4 if cap == 16 else 1):
        assert (await fleet.chat(proxy, messages=[{"role": "user", "content": "word " * words}])).status == 429
    credential = proxy.admission.pools.credentials["cloud"]
    assert (credential.cap.calls_max, credential.limit.capacity) == (cap, 16 if cap == 16 else 0)
    if cap == 16:
        assert [status.state for status in proxy.admission.pools.server_statuses()] == ["up"]
    fleet.book()
    assert fleet.books.rows("SELECT cap FROM caps") == [(11,)] * (cap == 11)
