"""How many calls each server gets, and which of several gets a call."""

import asyncio

import pytest

from fleetmeter_producers.simulated import ServerProfile, SimulatedServer
from tests.support.proxies import (
    CHAT,
    RunningProxy,
    ScriptedServer,
    begin,
    eventually,
    hold_replies,
    queue_depth,
    sglang,
    vllm,
)

TGI = {"/info": {"router": "text-generation-router", "max_concurrent_requests": 24}}
TENSORRT = {"/v1/models": {"data": [{"id": "sim", "owned_by": "tensorrt_llm"}]}}


def saying(text):
    return CHAT | {"messages": [{"role": "user", "content": text}]}


async def in_flight(http, proxy, servers, bodies, **options):
    """How many of the calls each server runs at once, and how many wait."""
    answer = hold_replies(*servers)
    calls = [begin(http, proxy, body, **options) for body in bodies]
    await eventually(lambda: sum(server.in_flight for server in servers) + queue_depth(proxy) == len(calls))
    counts = (*(server.in_flight for server in servers), queue_depth(proxy))
    answer.set()
    assert {reply.status for reply in await asyncio.gather(*calls)} == {200}
    return counts


@pytest.mark.parametrize(
    ("make_server", "upstream", "pool", "at_once"),
    [
        pytest.param(vllm, {}, {}, 256, id="vLLM"),
        pytest.param(sglang, {}, {}, 256, id="SGLang is not Ollama"),
        pytest.param(lambda: sglang(slots_by_rank=(10, 10)), {}, {}, 20, id="SGLang says how many"),
        pytest.param(lambda: ScriptedServer(gets=TGI), {}, {}, 24, id="TGI"),
        pytest.param(lambda: ScriptedServer(gets=TENSORRT), {}, {}, 256, id="TensorRT-LLM"),
        pytest.param(vllm, {"slots": 7}, {}, 7, id="the settings"),
        pytest.param(vllm, {}, {"units": 60}, 5, id="a stated pool"),
    ],
)
async def test_a_server_runs_as_many_calls_as_it_can(make_server, upstream, pool, at_once, tmp_path, http):
    async with make_server() as server, RunningProxy(tmp_path, {"url": server.url, **upstream}, pool=pool) as proxy:
        assert await in_flight(http, proxy, [server], [CHAT] * (at_once + 2)) == (at_once, 2)
    assert {call["slots"] for call in proxy.calls()} == {at_once}


@pytest.mark.parametrize(
    ("slots", "calls", "counts"), [((16, 16), 64, (16, 16, 32)), ((16, 16), 10, (5, 5, 0)), ((24, 8), 16, (12, 4, 0))]
)
async def test_replicas_on_one_host_share_the_load(slots, calls, counts, tmp_path, server, other, http):
    upstreams = [{"url": each.url, "slots": count} for each, count in zip((server, other), slots, strict=True)]
    async with RunningProxy(tmp_path, *upstreams) as proxy:
        assert await in_flight(http, proxy, [server, other], [CHAT] * calls) == counts


async def test_a_cloud_account_gets_only_what_overflows(tmp_path, server, other, http):
    async with RunningProxy(tmp_path, server.url, {"url": other.url, "locality": "remote"}) as proxy:
        assert await in_flight(http, proxy, [server, other], [CHAT] * 6) == (4, 2, 0)


async def test_a_full_server_holds_up_no_call_for_an_idle_one(tmp_path, server, http):
    hold_replies(server)
    async with (
        ScriptedServer(models=["small"], gets={"/props": {"total_slots": 2}}) as idle,
        RunningProxy(tmp_path, server.url, idle.url) as proxy,
    ):
        held = [begin(http, proxy) for _ in range(5)]
        await eventually(lambda: queue_depth(proxy))
        assert (await begin(http, proxy, CHAT | {"model": "small"})).status == 200
    await asyncio.gather(*held)


async def test_conversations_and_jobs_stay_where_their_cache_is(tmp_path, http):
    async with vllm() as one, vllm() as two, RunningProxy(tmp_path, one.url, two.url) as proxy:
        for turn in range(1, 4):
            for topic in ("red ", "tan ", "sky "):
                await begin(http, proxy, saying(topic * 500 * turn))
        for number in range(3):
            await begin(http, proxy, saying(f"Step {number}"), headers={"x-fleetmeter-job": "agent"})
    assert "".join(call["upstream"][-1] for call in proxy.calls()) == "121" * 3 + "222"


@pytest.mark.parametrize(
    ("slots", "calls", "counts"), [(4, 6, (4, 2, 0)), (256, 16, (16, 0, 0)), (256, 60, (28, 32, 0))]
)
async def test_a_job_spills_over_when_its_replica_has_no_room(slots, calls, counts, tmp_path, server, other, http):
    async with RunningProxy(tmp_path, *({"url": each.url, "slots": slots} for each in (server, other))) as proxy:
        found = await in_flight(http, proxy, [server, other], [CHAT] * calls, headers={"x-fleetmeter-job": "agent"})
    assert found == counts


async def test_a_wait_inside_llama_cpp_is_not_charged(tmp_path, http):
    async with (
        SimulatedServer(ServerProfile(slots=1, decode_tps=100)) as llama,
        RunningProxy(tmp_path, {"url": llama.url, "slots": 2}) as proxy,
    ):
        await asyncio.gather(begin(http, proxy), begin(http, proxy))
    first, second = proxy.calls()
    assert "server_queued_ms" not in first and second["server_queued_ms"] > 50
