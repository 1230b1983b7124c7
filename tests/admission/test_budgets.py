import asyncio
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from fleetmeter_core.budgets import resets_at
from fleetmeter_core.events.admission import Budget
from tests.support.books import call, mint_key, price
from tests.support.fleets import Fleet, budget, remote, statuses
from tests.support.processes import fleetmeter_daemon
from tests.support.proxies import RunningProxy, ScriptedServer, chat_reply, eventually

# The mock's reply has five tokens, so a call costs 0.05, and one with max_tokens=20 holds 0.20.
PRICE = price(provider="cloud", model="sim", per_million_output="10000")


def spend(amount, **fields):
    ended_at = fields.pop("ended_at", datetime.now(UTC))
    return call(provider="cloud", model="sim", output_tokens=round(amount * 100), ended_at=ended_at, **fields)


async def test_200_calls_at_once_over_three_proxies_pass_a_budget_by_one_call_at_most(fleet, server):
    await fleet.decide(PRICE, budget("3.02"))
    proxies = [await fleet.add_proxy(remote(server)) for _ in range(3)]
    calls = [task for number in range(200) for task in fleet.begin(1, proxies[number % 3], max_tokens=20)]
    # The ledger takes calls in while others run, so that some reach it before their settlement does and some after.
    while not all(task.done() for task in calls):
        await asyncio.to_thread(fleet.book)
    assert await statuses(calls) == [200] * 61 + [402] * 139
    assert len(server.received) == 61
    fleet.book()
    assert await fleet.balance() == fleet.books.value("SELECT sum(cost) FROM calls") == Decimal("3.05")
    last_paid, first_refused = "max(ended_at) FILTER (status = 200)", "min(ended_at) FILTER (status = 402)"
    assert fleet.books.value(f"SELECT {last_paid} <= {first_refused} FROM calls")


async def test_with_ample_budget_calls_run_at_full_concurrency(fleet, server):
    await fleet.decide(PRICE, budget("100"))
    proxy = await fleet.add_proxy(remote(server))
    server.reply = chat_reply(after=(answer := asyncio.Event()))
    calls = fleet.begin(16, proxy, max_tokens=20)
    await eventually(lambda: server.in_flight == 16)
    [row] = await fleet.get("/v1/budgets")
    assert (Decimal(row["held"]), Decimal(row["spent"])) == (Decimal("3.2"), 0)
    answer.set()
    assert await statuses(calls) == [200] * 16
    assert await fleet.balance() == Decimal("0.8")


async def test_the_402_names_the_budget_the_spend_and_the_reset_in_the_billing_zone(tmp_path, server):
    # A zone where it is about noon, so that no day ends during the test.
    zone = ZoneInfo(f"Etc/GMT{datetime.now(UTC).hour - 12:+d}")
    midnight = datetime.now(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    async with Fleet(tmp_path, billing={"timezone": zone.key}) as fleet:
        yesterday = spend(9, job="j", ended_at=midnight - timedelta(microseconds=1))
        await fleet.decide(PRICE, budget("1", job="j", per="day"), yesterday, spend(0.99, job="j", ended_at=midnight))
        await fleet.start_coordinator()
        proxy = await fleet.add_proxy(remote(server))
        assert (await fleet.chat(proxy, job="j")).status == 200
        refused = await fleet.chat(proxy, job="j")
        assert (refused.status, refused.message) == (
            402,
            "The daily budget of job j of tenant acme is spent: 1.04 of 1.00 USD. "
            f"It resets at {(midnight + timedelta(days=1)).isoformat()}.",
        )
        assert (await fleet.chat(proxy, job="other")).status == 200
        await fleet.decide(budget("2", job="j", per="day"))
        assert (await fleet.chat(proxy, job="j")).status == 200
        await fleet.decide(budget("10"))
        assert "total budget of tenant acme" in (await fleet.chat(proxy, job="other")).message


@pytest.mark.parametrize(
    ("per", "today", "reset"),
    [
        ("day", date(2026, 3, 29), "2026-03-30T00:00:00+02:00"),
        ("month", date(2026, 1, 31), "2026-02-01T00:00:00+01:00"),
        ("month", date(2026, 12, 1), "2027-01-01T00:00:00+01:00"),
    ],
)
def test_when_a_budget_resets(per, today, reset):
    limit = Budget(tenant="acme", per=per, limit=Decimal(1))
    assert resets_at(limit, today, ZoneInfo("Europe/Budapest")).isoformat() == reset


async def test_a_budgeted_tenant_cannot_use_a_remote_model_with_no_price(fleet, server):
    await fleet.decide(budget("5"))
    proxy = await fleet.add_proxy(remote(server))
    refused = await fleet.chat(proxy)
    assert (refused.status, server.received) == (403, [])
    assert "cloud/sim has no price" in refused.message
    assert (await fleet.chat(proxy, tenant="unbudgeted")).status == 200
    fleet.books.store(PRICE)
    assert (await fleet.chat(proxy)).status == 200


async def test_a_call_that_costs_nothing_passes_a_spent_budget(fleet, server):
    await fleet.decide(PRICE, budget("1"), spend(1))
    proxy = await fleet.add_proxy(remote(server))
    assert (await fleet.chat(proxy)).status == 402
    await fleet.decide(PRICE | {"per_million_output": "0"}, budget("0"))
    assert (await fleet.chat(proxy)).status == 200


async def test_a_spent_budget_leaves_the_free_server_of_a_model_that_also_has_a_paid_one(fleet, server):
    await fleet.decide(PRICE, budget("0"))
    async with ScriptedServer() as free:
        proxy = await fleet.add_proxy(remote(server), {"url": free.url, "slots": 1})
        assert await statuses(fleet.begin(4, proxy)) == [200] * 4
    assert (len(free.received), server.received) == (4, [])


async def test_a_users_budget_counts_the_ledger_and_calls_that_name_the_user_in_any_way(fleet, server):
    await fleet.decide(PRICE, budget("1.1", user="ann"), spend(1, user="ann"), spend(9, user="bob"))
    proxy = await fleet.add_proxy(remote(server))
    assert (await fleet.chat(proxy, user="ann")).status == 200
    calls = fleet.begin(3, proxy, headers={"X-Fleetmeter-User": "ann"}, user="bob")
    assert await statuses(calls) == [200, 402, 402]
    refused = await fleet.chat(proxy, user="ann")
    assert refused.message.startswith("The total budget of user ann of tenant acme is spent: 1.10 of 1.10 USD")
    assert await statuses(fleet.begin(1, proxy, user="bob") + fleet.begin(1, proxy)) == [200, 200]
    fleet.book()
    assert await fleet.balance() == Decimal("1.1")


async def test_a_keys_budget_binds_that_key_alone(fleet, server):
    proxy = await fleet.enter_async_context(RunningProxy(fleet.books.settings.data, remote(server)))
    (limited, secret), (other, other_secret) = (mint_key("tenant", tenant="acme") for _ in range(2))
    await fleet.decide(PRICE, limited, other, budget("0.1", key_id=limited.id, per="month"))
    assert await statuses(fleet.begin(3, proxy, key=secret)) == [200, 200, 402]
    fleet.book()
    assert [(await fleet.chat(proxy, key=key)).status for key in (secret, other_secret)] == [402, 200]


async def test_a_budget_binds_the_calls_that_are_reassigned_to_its_tenant(fleet, server):
    await fleet.decide(PRICE, budget("0.1"), {"type": "reassignment", "tenant": "old-name", "to": "acme"})
    proxy = await fleet.add_proxy(remote(server))
    assert await statuses(fleet.begin(4, proxy, tenant="old-name")) == [200, 200, 402, 402]
    assert await fleet.balance() == Decimal("0.1")
    fleet.book()
    assert await fleet.balance() == Decimal("0.1")


async def test_a_corrected_price_moves_booked_and_pending_spend_alike(fleet, server):
    await fleet.decide(PRICE, budget("5"), spend(1))
    await fleet.chat(await fleet.add_proxy(remote(server)))
    assert await fleet.balance() == Decimal("1.05")
    await fleet.decide(PRICE | {"per_million_output": "20000"})
    assert await fleet.balance() == Decimal("2.10")


async def test_a_call_that_hangs_up_while_it_waits_leaves_no_hold(fleet, server):
    await fleet.decide(PRICE, budget("0.1"))
    proxy = await fleet.add_proxy(remote(server))
    server.reply = chat_reply(after=(answer := asyncio.Event()))
    running = fleet.begin(1, proxy, max_tokens=20)
    await eventually(lambda: server.in_flight)
    [waiting] = fleet.begin(1, proxy, max_tokens=20)
    await eventually(lambda: fleet.app.state.coordinator._authorizer.has_waiting)
    waiting.cancel()
    await proxy.recorded(1)
    answer.set()
    assert await statuses(running) == [200]
    await eventually(lambda: not proxy.admission.reservations.settled)
    assert Decimal((await fleet.get("/v1/budgets"))[0]["held"]) == 0
    assert len(server.received) == 1


async def test_with_the_coordinator_down_only_budgeted_tenants_stop_even_after_the_proxy_restarts(
    fleet, server, impatient, monkeypatch
):
    # The next coordinator would wait this long for the proxy that has gone.
    monkeypatch.setattr("fleetmeter_control.coordinator.fleet.WARM_UP_S", 0.2)
    await fleet.decide(PRICE, budget("5"))
    proxy = await fleet.add_proxy(remote(server), node="gpu")
    await fleet.stop_coordinator()
    for _ in range(2):
        assert [(await fleet.chat(proxy, tenant=tenant)).status for tenant in ("acme", "other")] == [503, 200]
        await fleet.stop_proxy(proxy)
        proxy = await fleet.add_proxy(remote(server), node="gpu")
    never_in_touch = await fleet.add_proxy(remote(server))
    assert (await fleet.chat(never_in_touch)).status == 503
    await fleet.start_coordinator()
    await eventually(lambda: proxy.admission.link.in_touch)
    assert (await fleet.chat(proxy)).status == 200


async def test_a_killed_coordinator_recovers_spend_that_the_ledger_has_not_seen_and_holds(tmp_path, server):
    def coordinator():
        return fleetmeter_daemon("api", "--port", fleet.port, "--data", "api", cwd=tmp_path)

    async with Fleet(tmp_path) as fleet:
        await fleet.decide(PRICE, budget("0.2"))
        with coordinator() as first:
            await asyncio.to_thread(first.wait_for_url, f"{fleet.url}/v1/budgets")
            proxy = await fleet.add_proxy(remote(server))
            assert await statuses(fleet.begin(3, proxy, max_tokens=5)) == [200] * 3
            assert await fleet.balance() == Decimal("0.15")
            server.reply = chat_reply(after=(answer := asyncio.Event()))
            running = fleet.begin(1, proxy, max_tokens=5)
            await eventually(lambda: server.in_flight)
            first.kill()
        answer.set()
        assert await statuses(running) == [200]
        with coordinator() as second:
            await asyncio.to_thread(second.wait_for_url, f"{fleet.url}/v1/budgets")
            assert (await fleet.chat(proxy, max_tokens=5)).status == 402
            assert await fleet.balance() == Decimal("0.2")
            fleet.book()
            assert await fleet.balance() == fleet.books.value("SELECT sum(cost) FROM calls") == Decimal("0.2")


async def test_a_slow_report_delays_no_hold(fleet, server):
    await fleet.decide(PRICE, budget("5"))
    proxy = await fleet.add_proxy(remote(server))
    reports = fleet.app.state.reports
    stuck, release = [], asyncio.Event()
    original = reports.run

    async def run_stuck(heartbeat):
        def wait(reader):
            stuck.append(reader)
            asyncio.run_coroutine_threadsafe(release.wait(), loop).result()
            return heartbeat(reader)

        return await original(wait)

    loop, reports.run = asyncio.get_running_loop(), run_stuck
    at_once = fleet.books.settings.api.reports_at_once
    queries = [asyncio.create_task(fleet.get("/v1/throttles")) for _ in range(2 * at_once)]
    try:
        await eventually(lambda: len(stuck) == at_once)
        assert (await fleet.chat(proxy)).status == 200
    finally:
        release.set()
    assert await asyncio.gather(*queries) == [[]] * 2 * at_once


@pytest.mark.parametrize(
    ("decision", "status"), [(budget("0"), 402), ({"type": "data_rule", "tenant": "acme", "providers": []}, 403)]
)
async def test_a_budget_or_a_rule_also_binds_the_calls_that_were_already_waiting(fleet, server, decision, status):
    await fleet.decide(PRICE)
    proxy = await fleet.add_proxy(remote(server, slots=1))
    server.reply = chat_reply(after=(answer := asyncio.Event()))
    calls = fleet.begin(3, proxy)
    await eventually(lambda: proxy.admission.loads()[0].queue_depth == 2)
    await fleet.decide(decision)
    answer.set()
    assert (await statuses(calls), len(server.received)) == ([200, status, status], 1)
