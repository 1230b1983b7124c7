import asyncio
import json
from decimal import Decimal

import openai
import pytest

from fleetmeter_control.coordinator.peers import Addresses, peer_url
from tests.support.books import price
from tests.support.fleets import budget, remote, statuses
from tests.support.proxies import CHAT, ScriptedServer, chat_reply, eventually, hold_replies, json_reply, vllm


@pytest.fixture
async def other():
    async with ScriptedServer() as server:
        yield server


async def test_eight_calls_to_one_of_two_nodes_run_four_on_each_and_are_recorded_once(fleet, server, other):
    first, second = await fleet.add_proxy(server.url), await fleet.add_proxy(other.url)
    answer = hold_replies(server, other)
    calls = fleet.begin(8, first)
    await eventually(lambda: (server.in_flight, other.in_flight) == (4, 4))
    answer.set()
    assert await statuses(calls) == [200] * 8
    assert [[call["node"] for call in proxy.calls()] for proxy in (first, second)] == [["node-1"] * 4, ["node-2"] * 4]


async def test_a_waiting_call_takes_the_first_slot_on_any_node_and_its_whole_wait_is_queue_time(fleet, server, other):
    first = await fleet.add_proxy({"url": server.url, "slots": 1})
    second = await fleet.add_proxy({"url": other.url, "slots": 1})
    own, peers = hold_replies(server), hold_replies(other)
    running = fleet.begin(2, first)
    await eventually(lambda: server.in_flight and other.in_flight)
    [waiting] = fleet.begin(1, first, job="late")
    await eventually(lambda: first.admission.loads()[0].queue_depth)
    await asyncio.sleep(0.1)
    assert second.admission.loads()[0].queue_depth == 0
    peers.set()
    assert (await waiting).status == 200
    [late] = [call for call in second.calls() if call.get("job") == "late"]
    assert late["queued_ms"] >= 100
    own.set()
    assert await statuses(running) == [200, 200]


async def test_calls_that_wait_on_two_nodes_at_once_leak_no_slot(fleet, server, other):
    proxies = [await fleet.add_proxy({"url": mock.url, "slots": 2}) for mock in (server, other)]
    calls = [task for proxy in proxies for task in fleet.begin(40, proxy)]
    await eventually(lambda: server.received)
    for task in calls[30:50]:
        task.cancel()
    assert await statuses(calls[:30] + calls[50:]) == [200] * 60
    answer = hold_replies(server, other)
    calls = fleet.begin(4, proxies[0])
    await eventually(lambda: (server.in_flight, other.in_flight) == (2, 2))
    answer.set()
    await statuses(calls)


async def test_any_proxy_lists_and_takes_any_model_and_no_key_travels(fleet, server, monkeypatch):
    monkeypatch.setenv("FLEETMETER_NODE_KEY", node_key := await fleet.key("node"))
    key = await fleet.key(tenant="acme")
    described = price(model="big", capabilities=["tools"], context_window=4096, per_million_output="10000")
    await fleet.decide(described, budget("5"))
    async with ScriptedServer(models=["big"]) as big:
        entry = await fleet.add_proxy(server.url)
        serving = await fleet.add_proxy(big.url)
        seen, identify = [], serving.admission.identify
        serving.admission.identify = lambda headers: seen.append(dict(headers)) or identify(headers)
        assert (await fleet.chat(entry, model="big", key=key, tenant="forged", job="j")).status == 200
    assert not [secret for secret in (key, node_key) if secret in repr((seen, big.received))]
    assert (entry.calls(), [(call["tenant"], call["job"]) for call in serving.calls()]) == ([], [("acme", "j")])
    assert await fleet.get("/v1/budgets", key)
    async with fleet.http.get(f"{entry.url}/v1/models", headers={"x-api-key": key}) as reply:
        models = {model["id"]: model for model in (await reply.json())["data"]}
    assert (set(models), models["big"]["capabilities"], models["big"]["context_window"]) == (
        {"sim", "big"},
        ["tools"],
        4096,
    )


async def test_a_forwarded_call_is_settled_once(fleet, server):
    await fleet.decide(price(model="sim", per_million_output="10000"), budget("0.12"))
    async with ScriptedServer(models=["small"]) as small:
        entry = await fleet.add_proxy(small.url)
        await fleet.add_proxy(server.url)
        assert await statuses(fleet.begin(6, entry, max_tokens=20)) == [200] * 3 + [402] * 3
    assert await fleet.balance() == Decimal("0.15")


async def test_a_real_models_stream_comes_through_another_nodes_proxy(fleet, server, llama_server):
    entry, serving = await fleet.add_proxy(server.url), await fleet.add_proxy(llama_server)
    async with openai.AsyncOpenAI(base_url=f"{entry.url}/v1", api_key="none") as client:
        asked = CHAT | {"model": "smol", "max_tokens": 4, "stream_options": {"include_usage": True}}
        chunks = [chunk async for chunk in await client.chat.completions.create(**asked, stream=True)]
    [call] = serving.calls()
    assert (entry.calls(), call["node"], call["output_tokens"]) == ([], "node-2", chunks[-1].usage.completion_tokens)


async def test_a_hang_up_reaches_the_other_nodes_server_and_is_recorded_there(fleet, server):
    hold_replies(server)
    async with ScriptedServer(models=["small"]) as small:
        entry, serving = await fleet.add_proxy(small.url), await fleet.add_proxy(server.url)
        [call] = fleet.begin(1, entry)
        await eventually(lambda: server.in_flight)
        call.cancel()
        await eventually(lambda: server.received[0].hung_up)
    assert (entry.calls(), [call["outcome"] for call in await serving.recorded()]) == ([], ["cancelled"])


async def test_a_call_goes_only_to_a_node_that_takes_its_format(fleet, server, other):
    entry = await fleet.add_proxy({"url": server.url, "slots": 1, "queue_timeout_s": 0.2})
    await fleet.add_proxy({"url": other.url, "formats": ["messages"]})
    answer = hold_replies(server)
    running = fleet.begin(1, entry)
    await eventually(lambda: server.in_flight)
    assert ((await fleet.chat(entry)).status, other.received) == (503, [])
    answer.set()
    await statuses(running)


async def test_a_job_stays_on_its_node_through_whichever_proxy_it_comes(fleet, server, other):
    first, second = await fleet.add_proxy(server.url), await fleet.add_proxy(other.url)
    await fleet.chat(second, job="agent")
    await eventually(lambda: any(first.admission.affinity._jobs.values))
    for _ in range(3):
        await fleet.chat(first, job="agent")
    await fleet.chat(first, job="another")
    assert (len(server.received), len(other.received)) == (1, 4)


async def test_a_dead_server_and_then_a_dead_proxy_are_routed_around(fleet, server):
    async with ScriptedServer() as doomed:
        second = await fleet.add_proxy(doomed.url)
        first = await fleet.add_proxy(server.url)
        await fleet.chat(second, job="agent")
    await eventually(lambda: any(first.admission.affinity._jobs.values))
    assert [(await fleet.chat(proxy, job="agent")).status for proxy in (first, second)] == [200, 200]

    # With the coordinator down too, nobody tells the first proxy that the second is gone.
    await fleet.stop_coordinator()
    await fleet.stop_proxy(second)
    assert await statuses(fleet.begin(12, first)) == [200] * 12
    fleet.book()
    assert fleet.books.rows("SELECT node, count(*) FROM calls WHERE outcome = 'ok' GROUP BY 1 ORDER BY 1") == [
        ("node-1", 1),
        ("node-2", 14),
    ]


async def test_a_peers_cloud_account_is_no_overflow_for_a_local_model(fleet, server, other):
    entry = await fleet.add_proxy({"url": server.url, "slots": 1})
    await fleet.add_proxy(remote(other))
    server.reply = chat_reply(after=0.02)
    assert (await statuses(fleet.begin(5, entry)), other.received) == ([200] * 5, [])


async def test_only_a_peer_may_request_lease_a_slot_or_claim_one(fleet, server):
    proxy = await fleet.add_proxy(server.url)
    async with fleet.http.post(f"{proxy.url}/fleet/slot", data=json.dumps({"type": "release", "id": "x"})) as reply:
        assert reply.status == 401
    assert (await fleet.chat(proxy, headers={"X-Fleetmeter-Reservation": "made-up"})).status == 503
    assert server.received == []


async def test_nodes_are_listed_with_their_load_and_their_last_sign_of_life(fleet, server, monkeypatch):
    async def listed(*expected):
        while [(row["slots_in_use"], row["queue_depth"], row["alive"]) for row in await fleet.get("/v1/nodes")] != [
            expected
        ]:
            await asyncio.sleep(0.02)

    proxy = await fleet.add_proxy({"url": server.url, "slots": 2})
    answer = hold_replies(server)
    calls = fleet.begin(5, proxy)
    await listed(2, 3, True)
    answer.set()
    await statuses(calls)
    fleet.proxies.remove(proxy)
    await proxy.__aexit__(OSError, None, None)
    monkeypatch.setattr("fleetmeter_control.coordinator.fleet.SILENCE_MAX_S", 0.2)
    await listed(0, 0, False)
    [row] = await fleet.get("/v1/nodes")
    assert (row["node"], row["models"], row["slots"]) == ("node-1", ["sim"], 2)


async def test_a_node_that_is_stopped_leaves_the_fleet_and_the_others_say_how_their_servers_are(fleet, server):
    server.reply = json_reply({}, status=500)
    async with vllm() as healthy:
        proxy = await fleet.add_proxy(server.url, healthy.url)
        await fleet.stop_proxy(await fleet.add_proxy(healthy.url))
        assert await statuses(fleet.begin(8, proxy)) == [200] * 8
        while proxy.upstreams.servers["upstream-1"].health.state != "resting":
            await fleet.chat(proxy)
        while (rows := await fleet.get("/v1/nodes"))[0]["servers"][0]["state"] != "resting":
            await asyncio.sleep(0.02)
    assert [row["node"] for row in rows] == ["node-1"]
    assert "resting" in await (await fleet.http.get(fleet.url + "/v1/nodes?format=csv")).text()
    assert [(each["kind"], each["state"], each["slots"]) for each in rows[0]["servers"]] == [
        ("other", "resting", 4),
        ("vllm", "up", 256),
    ]


async def test_a_sick_nodes_calls_go_to_the_healthy_one_and_the_tenant_pays_once(fleet, server, other):
    await fleet.decide(price(model="sim", per_second="1", per_million_output="10000"), budget("1000000"))
    server.reply = json_reply({}, status=500, after=0.01)
    sick, healthy = await fleet.add_proxy(server.url), await fleet.add_proxy({"url": other.url, "slots": 1})
    for proxy in (healthy, sick):
        assert await statuses(fleet.begin(10, proxy, max_tokens=5)) == [200] * 10
    fleet.book()
    query = "SELECT node, outcome, count(DISTINCT id), bool_or(cost > 0) FROM calls GROUP BY ALL ORDER BY 1"
    assert fleet.books.rows(query) == [("node-1", "error", len(server.received), False), ("node-2", "ok", 20, True)]
    assert await fleet.balance() == fleet.books.value("SELECT sum(cost) FROM calls")


async def test_a_peers_only_server_is_still_tried_while_it_rests(fleet, server):
    entry = await fleet.add_proxy()
    await fleet.add_proxy(server.url)
    server.replies = [json_reply({}, status=500)] * 4
    assert [(await fleet.chat(entry)).status for _ in range(5)] == [500] * 4 + [200]


async def test_replicas_on_two_nodes_share_the_load_long_before_one_is_full(fleet):
    async with vllm() as near, vllm() as far:
        entry = await fleet.add_proxy(near.url)
        await fleet.add_proxy(far.url)
        await eventually(lambda: entry.admission.peers.free_slots)
        answer, calls = hold_replies(near, far), []
        while len(calls) < 24:
            calls.extend(fleet.begin(1, entry))
            await eventually(lambda: near.in_flight + far.in_flight == len(calls))
        assert (near.in_flight, far.in_flight) == (14, 10)
        answer.set()
        await statuses(calls)


HEAD, GPU_1, GPU_2 = (
    Addresses("127.0.0.1", "127.0.0.1"),
    Addresses("10.0.0.1", "10.0.0.9"),
    Addresses("10.0.0.2", "10.0.0.9"),
)


@pytest.mark.parametrize(
    ("url", "own", "asker", "reached_at"),
    [
        pytest.param("http://0.0.0.0:8400", GPU_1, GPU_2, "http://10.0.0.1:8400", id="where it calls from"),
        pytest.param("http://0.0.0.0:8400", HEAD, GPU_2, "http://10.0.0.9:8400", id="on the coordinator's machine"),
        pytest.param("https://0.0.0.0:8400", GPU_1, GPU_2, "https://10.0.0.1:8400", id="with TLS"),
        pytest.param("http://127.0.0.1:8400", HEAD, GPU_2, None, id="loopback of another machine"),
        pytest.param("http://127.0.0.1:8400", GPU_1, GPU_1, "http://127.0.0.1:8400", id="loopback of the same"),
        pytest.param("https://gpu-1.internal", GPU_1, HEAD, "https://gpu-1.internal", id="as advertised"),
    ],
)
def test_where_a_peer_is_reached(url, own, asker, reached_at):
    assert peer_url(url, own, asker) == reached_at
