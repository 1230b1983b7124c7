"""Each kind, from its cause to a receiver, and then to its end."""

from datetime import timedelta

import pytest

from fleetmeter_control.coordinator.fleet import CredentialStatus, FleetState, Node
from fleetmeter_control.coordinator.roles import RoleStatus
from fleetmeter_core.coordination import SILENCE_MAX_S, ServerStatus
from tests.alerts.rig import play_steady_week
from tests.support.books import call, price, timing
from tests.support.fleets import budget

DAY = timedelta(days=1)


async def news_within(rig, receiver, seconds=30, **options):
    known = len(receiver.news)
    await rig.run(int(seconds), **options)
    return receiver.news[known:]


def node(*, alive=True, server="up"):
    servers = [ServerStatus(node="gpu-1", upstream="vllm", kind="vllm", state=server)] * alive
    return FleetState(nodes=[Node("gpu-1", [], 1, 0, 0, None, alive, servers)])


@pytest.mark.parametrize("part", [{}, {"job": "nightly"}, {"user": "kim"}, {"key_id": "fm_3fa09c41d2"}], ids=str)
async def test_a_budget_is_told_at_80_and_at_100_percent_and_ends_when_it_resets(rig, receiver, part):
    rig.store(budget(100, per="day", **part), rig.spending(79, **part), rig.spending(500, tenant="other", **part))
    assert await news_within(rig, receiver, 4) == []
    rig.store(rig.spending(1, **part))
    assert await news_within(rig, receiver, 4) == ["started budget_low"]
    rig.store(rig.spending(21, **part))
    assert await news_within(rig, receiver, 4) == ["started budget_spent"]
    alert = receiver.taken[-1].json["data"]
    assert alert.items() >= {"tenant": "acme", "severity": "critical", **part}.items()
    assert alert["text"].endswith("tenant acme is spent: 101.00 of 100.00 USD is used. It resets on 2026-12-16.")
    rig.now += DAY
    assert await news_within(rig, receiver, 4) == ["ended budget_low", "ended budget_spent"]


@pytest.mark.parametrize("part", [{}, {"user": "kim"}], ids=str)
async def test_a_budget_that_will_run_out_is_told_with_the_day(rig, receiver, part):
    days = [rig.spending(10, days * DAY, **part) for days in range(1, 15)]
    rig.store(budget(330, per="month", **part), *days, rig.spending(4, **part))
    assert await news_within(rig, receiver, 4) == []
    # 144 is spent, and the rest of the 15th adds 5.60. The 10 days after it bring that to 249.60.
    rig.store(budget(245, per="month", **part))
    assert await news_within(rig, receiver, 20) == ["started budget_forecast"]
    assert "is forecast to run out on 2026-12-25: 144.00 of 245.00 USD" in receiver.taken[0].json["data"]["text"]
    rig.store(budget(400, per="month", **part))
    assert await news_within(rig, receiver, 120, step_s=20) == ["ended budget_forecast"]


async def test_spend_far_above_a_tenants_usual_is_told_and_a_new_tenants_is_not(rig, receiver):
    rig.store(*(rig.spending(10, days * DAY) for days in range(1, 6)), rig.spending(29), rig.spending(99, tenant="new"))
    assert await news_within(rig, receiver, 4) == []
    rig.store(rig.spending(11))
    assert await news_within(rig, receiver) == ["started spend_spike"]
    text = "Tenant acme has spent 40.00 USD within 24 hours. It usually spends at most 10.00 in that time."
    assert receiver.taken[0].json["data"]["text"] == text
    assert await news_within(rig, receiver, 27 * 3600, step_s=3600) == ["ended spend_spike"]


async def test_a_dead_server_is_not_said_to_be_back_while_its_node_is_down(rig, receiver):
    rig.fleet = node(server="down")
    # An idle proxy takes up to 15 s to notice.
    assert await news_within(rig, receiver, 15) == ["started server_down"]
    rig.fleet = node(alive=False)
    assert await news_within(rig, receiver, 30 - SILENCE_MAX_S) == ["started node_down"]
    assert await news_within(rig, receiver, 600, step_s=60) == []
    rig.fleet = node()
    assert await news_within(rig, receiver) == ["ended server_down", "ended node_down"]


async def test_a_restart_is_no_alert_and_a_crash_loop_is_two(rig, receiver):
    for down_s in (8, 20, 20, 20, 20):
        rig.fleet = node(alive=False)
        await rig.run(down_s, 4)
        rig.fleet = node()
        await rig.run(60, 20)
    assert receiver.news == ["started node_down", "ended node_down", "started node_down"]
    assert await news_within(rig, receiver, 900, step_s=300) == ["ended node_down"]


async def test_a_dead_worker_and_an_empty_account_are_told(rig, receiver):
    empty = CredentialStatus("prod", 1, 1, None, None, 0, 0)._replace(out_of_money=True)
    rig.fleet = FleetState(roles=[RoleStatus("worker", "db-1", "down", rig.now)], credentials=[empty])
    assert await news_within(rig, receiver, 20) == ["started out_of_money", "started node_down"]


@pytest.mark.parametrize("cause", ["standstill", "kafka", "shipper"])
async def test_a_stuck_pipeline_is_told(rig, receiver, cause):
    rig.stalled_since = rig.now if cause == "standstill" else None
    rig.kafka_error = "No broker answers." if cause == "kafka" else None
    rig.fleet = FleetState(roles=[RoleStatus("shipper", "proxy a:1", "stalled" if cause == "shipper" else "up", None)])
    assert await news_within(rig, receiver, 20) == ["started pipeline_stuck"]
    rig.stalled_since, rig.kafka_error, rig.fleet = None, None, FleetState()
    assert await news_within(rig, receiver) == ["ended pipeline_stuck"]


async def test_a_bad_verdict_outlasts_a_night_without_calls_and_ends_with_sound_ones(rig, receiver):
    def calls(count, **fields):
        ends = (rig.now - timedelta(seconds=1 + number) for number in range(count))
        made = [call(sent_at=end - timedelta(seconds=1), ended_at=end, output_tokens=50, **fields) for end in ends]
        return [line for it in made for line in (it, timing(it, decode_tps=50, decode_ms=1000, concurrency=1))]

    await rig.run(2)
    rig.store(*calls(8, outcome="error", status=500))
    assert await news_within(rig, receiver) == ["started bad_verdict"]
    assert receiver.taken[0].json["data"]["text"].startswith("smol on gpu-1 has the verdict failing. The server failed")
    assert await news_within(rig, receiver, 12 * 3600, step_s=3 * 3600) == []
    rig.store(*calls(30))
    assert await news_within(rig, receiver, 1800, step_s=600) == ["ended bad_verdict"]


async def test_calls_with_no_price_are_told_unless_they_need_none(rig, receiver):
    failed = rig.spending(5, model="mistyped", outcome="error")
    rig.store(failed, rig.spending(5, provider="local", model="smol"))
    assert await news_within(rig, receiver, 2) == []
    rig.store(rig.spending(5, model="new"))
    assert await news_within(rig, receiver) == ["started unpriced_calls"]
    assert receiver.taken[0].json["data"]["text"].startswith("cloud/new has 1 call with no price")
    rig.store(price(provider="cloud", model="new", per_million_input=1))
    assert await news_within(rig, receiver) == ["ended unpriced_calls"]


async def test_a_steady_week_raises_none(rig, receiver):
    await play_steady_week(rig, timedelta(hours=21))
    assert rig.books.value("SELECT count(*) FROM calls") > 40_000
    assert receiver.attempts == []
