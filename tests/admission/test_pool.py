import asyncio
from collections import Counter
from time import monotonic

import msgspec
import pytest

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.policy import Policy
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission import Admission, Ask, Caller
from fleetmeter_producers.wire.formats import FORMATS
from fleetmeter_producers.wire.request import parse_request
from tests.support.fleets import Fleet, remote, statuses
from tests.support.proxies import chat_reply, eventually, json_reply

REQUEST = parse_request(FORMATS["/v1/chat/completions"], b'{"model": "smol"}')


def deployment(**fields):
    names = {"upstream": "llama", "node": "gpu-1", "provider": "local", "model": "smol"}
    return Deployment(**names | {"formats": frozenset({"chat"}), "queue_timeout_s": 60, "call_timeout_s": 60} | fields)


class Door:
    """Admission with no HTTP in front of it."""

    def __init__(self, folder, **sections):
        self.admission = Admission(msgspec.convert({"data": str(folder), **sections}, Settings))
        self.entered, self.refused, self.tasks = [], [], []

    async def knock(self, *deployments, tenant="acme", count=1):
        async def one():
            try:
                ticket = await self.admission.admit(
                    Caller(tenant), Ask(REQUEST, lambda: deployments, monotonic(), "id")
                )
                self.entered.append((tenant, ticket))
            except Refusal as refusal:
                self.refused.append((tenant, refusal.status))

        self.tasks += [asyncio.create_task(one()) for _ in range(count)]
        await self.settle()

    async def finish(self, index):
        self.entered[index][1].finish()
        await self.settle()

    async def settle(self):
        for _ in range(10):
            await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("pool", "deployments", "at_once"),
    [
        pytest.param({}, [deployment()], 4, id="48 units at 12 a call"),
        pytest.param({"units": 100, "local_call_units": 30}, [deployment()], 3, id="configured units"),
        pytest.param({}, [deployment(slots=7)], 7, id="slots that do not divide the pool"),
        pytest.param({}, [deployment(slots=8, server_slots=2)], 8, id="the settings go before the server"),
        pytest.param({}, [deployment(server_slots=20)], 20, id="as many as the server runs"),
        pytest.param(
            {},
            [deployment(slots=9), deployment(upstream="b", slots=9), deployment(upstream="c")],
            22,
            id="each its own",
        ),
        pytest.param({"units": 48}, [deployment(server_slots=20)], 4, id="a stated pool holds every server"),
        pytest.param({"units": 48}, [deployment(slots=9), deployment(upstream="b", slots=9)], 9, id="and their slots"),
        pytest.param(
            {}, [deployment(model_slots=1), deployment(model="other", model_slots=1)], 2, id="one for each model"
        ),
        pytest.param({}, [deployment(), deployment(upstream="second")], 4, id="servers on one node share it"),
        pytest.param({}, [deployment(), deployment(upstream="second", node="gpu-2")], 8, id="each node has its pool"),
        pytest.param(
            {}, [deployment(), deployment(upstream="cloud", credential="key")], 4 + 16, id="remote calls take none"
        ),
        pytest.param({"remote_call_units": 8}, [deployment(credential="key")], 6, id="unless configured"),
    ],
)
async def test_how_many_calls_run_at_once(tmp_path, pool, deployments, at_once):
    door = Door(tmp_path, pool=pool)
    await door.knock(*deployments, count=30)
    assert len(door.entered) == at_once
    await door.finish(0)
    await door.finish(0)
    assert len(door.entered) == at_once + 1


async def test_tenants_take_turns_however_many_calls_one_has_queued(tmp_path):
    door = Door(tmp_path)
    for tenant, count in (("a", 5), ("b", 2), ("c", 1)):
        await door.knock(deployment(slots=1), tenant=tenant, count=count)
    for index in range(7):
        await door.finish(index)
    assert "".join(tenant for tenant, _ in door.entered) == "aabcabaa"


async def test_a_call_for_a_busy_model_holds_up_none_for_a_free_one(tmp_path):
    door = Door(tmp_path)
    await door.knock(deployment(model_slots=1), count=2)
    await door.knock(deployment(model="other", model_slots=1))
    assert [ticket.deployment.model for _, ticket in door.entered] == ["smol", "other"]


async def test_small_calls_do_not_starve_one_that_takes_the_whole_node(tmp_path):
    door = Door(tmp_path, pool={"units": 48})
    await door.knock(deployment())
    await door.knock(deployment(upstream="big", slots=1), tenant="big")
    await door.knock(deployment(), count=3)
    await door.finish(0)
    assert [tenant for tenant, _ in door.entered] == ["acme", "big"]


async def test_a_full_queue_turns_away_the_tenant_that_filled_it(tmp_path):
    door = Door(tmp_path, pool={"queue_length_max": 4})
    await door.knock(deployment(slots=1), tenant="flood", count=6)
    await door.knock(deployment(slots=1), tenant="quiet")
    assert door.refused == [("flood", 429)] * 2
    await door.finish(0)
    await door.finish(1)
    assert door.entered[2][0] == "quiet"


async def test_a_call_cancelled_just_as_its_turn_comes_passes_the_slot_on(tmp_path):
    door = Door(tmp_path)
    for tenant in "abc":
        await door.knock(deployment(slots=1), tenant=tenant)
    door.entered[0][1].finish()
    door.tasks[1].cancel()
    await door.settle()
    assert [tenant for tenant, _ in door.entered] == ["a", "c"]


async def test_a_call_that_waits_too_long_is_a_queue_timeout_and_free(tmp_path, server):
    server.reply = chat_reply(after=(release := asyncio.Event()))
    async with Fleet(tmp_path) as fleet:
        fleet.books.store(
            {
                "type": "price",
                "provider": "local",
                "model": "sim",
                "valid_from": "2020-01-01T00:00:00Z",
                "per_second": "1",
            }
        )
        await fleet.start_coordinator()
        proxy = await fleet.add_proxy({"url": server.url, "slots": 1, "queue_timeout_s": 0.05})
        running = fleet.begin(1, proxy)
        await eventually(lambda: server.in_flight)
        assert (await fleet.chat(proxy)).status == 503
        release.set()
        assert await statuses(running) == [200]
        fleet.book()
    assert fleet.books.rows("SELECT outcome, cost > 0 FROM calls ORDER BY 1") == [
        ("ok", True),
        ("queue_timeout", False),
    ]


@pytest.mark.parametrize(("is_remote", "at_once"), [(True, 11), (False, 16)])
async def test_sixteen_429s_in_flight_cut_a_remote_cap_once_and_no_local_limit(fleet, server, is_remote, at_once):
    proxy = await fleet.add_proxy(remote(server) if is_remote else {"url": server.url, "slots": 16})
    server.reply = json_reply({}, status=429, after=(answer := asyncio.Event()))
    burst = fleet.begin(16, proxy)
    await eventually(lambda: server.in_flight == 16)
    answer.set()
    assert await statuses(burst) == [429] * 16

    server.reply = chat_reply(after=(answer := asyncio.Event()))
    calls = fleet.begin(20, proxy)
    await eventually(lambda: proxy.admission.loads()[0][-2:] == (at_once, 20 - at_once))
    answer.set()
    assert await statuses(calls) == [200] * 20
    fleet.book()
    assert [row["cap"] for row in await fleet.get("/v1/caps")] == [11] * is_remote


async def test_retry_after_pauses_the_credential(fleet, server):
    proxy = await fleet.add_proxy(remote(server))
    server.replies = [json_reply({}, status=429, headers={"retry-after-ms": "300"})]
    assert [(await fleet.chat(proxy)).status for _ in range(2)] == [429, 200]
    fleet.book()
    assert fleet.books.value("SELECT max(sent_at) - min(ended_at) >= INTERVAL 290 MILLISECOND FROM calls")


async def test_batch_work_yields_to_people_and_still_gets_its_turns(tmp_path):
    door, one_slot = Door(tmp_path), deployment(slots=1)
    door.admission.link.policy = Policy(weights_by_tenant={"batch": 0.25, "vip": 2})
    await door.knock(one_slot, tenant="batch", count=20)
    for tenant in ("people", "vip"):
        await door.knock(one_slot, tenant=tenant, count=20)
    for index in range(60):
        await door.finish(index)
    turns = [tenant for tenant, _ in door.entered]
    assert Counter(turns[1:27]) == {"batch": 2, "people": 8, "vip": 16}
    assert "batch" not in turns[1:10]
