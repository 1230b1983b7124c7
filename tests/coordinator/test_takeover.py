"""Several APIs on one ledger grant a budget once, whatever becomes of the one that coordinates."""

import asyncio
import signal

from tests.coordinator.roles import PRICE, Role, balance, becomes, in_front_of, metrics, rows
from tests.support.fleets import Fleet, budget, remote, statuses
from tests.support.proxies import RunningProxy, eventually, hold_replies


async def test_two_apis_with_their_own_data_folders_on_s3_grant_a_budget_once(tmp_path, server, s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    url = s3_server.new_url()
    async with Fleet(tmp_path, ledger={"url": url}) as fleet:
        await fleet.decide(PRICE, budget("5"))
        first = await fleet.enter_context(Role("api", tmp_path / "a", f'[ledger]\nurl = "{url}"')).healthy()
        second = await fleet.enter_context(Role("api", tmp_path / "b", f'[ledger]\nurl = "{url}"')).healthy()
        # Each finds the API on its own folder, so the second one's are passed on by a standby.
        proxies = [
            await fleet.enter_async_context(RunningProxy(api.home, remote(server), node=api.home.name))
            for api in (first, second)
        ]
        calls = [task for proxy in proxies for task in fleet.begin(5, proxy, max_tokens=5)]
        assert await statuses(calls) == [200] * 5 + [402] * 5
        for api, is_coordinator in ((first, 1), (second, 0)):
            await becomes(lambda api=api: balance(fleet, api), (5, 0))
            assert [node["node"] for node in await rows(fleet, api, "/v1/nodes")] == ["a", "b"]
            exported = await metrics(fleet, api)
            assert exported["fleetmeter_coordinator"] == is_coordinator
            assert exported['fleetmeter_budget_spent_ratio{per="total",tenant="acme"}'] == 1

        # This is a third machine, with no API on its folder.
        await fleet.decide(budget("7"))
        assert [proxy.admission.link.policy.budgets[0].limit for proxy in proxies] == [7, 7]

        assert (await fleet.chat(proxies[1], max_tokens=5)).status == 200
        first.kill()
        assert await statuses(fleet.begin(3, proxies[1], max_tokens=5)) == [200, 402, 402]
        assert len(server.received) == 7


async def test_a_frozen_coordinator_is_replaced_while_calls_wait_and_grants_nothing_when_it_thaws(tmp_path, server):
    async with Fleet(tmp_path) as fleet:
        await fleet.decide(PRICE, budget("5"))
        first = await fleet.enter_context(Role("api", tmp_path / "api")).healthy()
        second = await fleet.enter_context(Role("api", tmp_path / "api")).healthy()
        both, only_first = [
            await fleet.enter_async_context(RunningProxy(tmp_path / name, remote(server), node=name, edge={"url": url}))
            for name, url in (("both", [first.url, second.url]), ("only-first", first.url))
        ]
        answer = hold_replies(server)
        calls = fleet.begin(2, only_first, max_tokens=5)
        await eventually(lambda: server.in_flight == 2)
        first.send(signal.SIGSTOP)
        calls += fleet.begin(5, both, max_tokens=5) + fleet.begin(2, only_first, max_tokens=5)
        await eventually(lambda: server.in_flight == 5)
        first.send(signal.SIGCONT)
        await eventually(lambda: only_first.admission.link.coordinator == both.admission.link.coordinator)
        answer.set()
        assert await statuses(calls) == [200] * 5 + [402] * 4
        assert [await balance(fleet, api) for api in (first, second)] == [(5, 0), (5, 0)]
        assert "Another API has taken over" in first.output

        # A clean stop hands the lease back, with the spend that no worker has stored.
        await fleet.decide(budget("6"))
        await asyncio.to_thread(second.stop)
        assert await statuses(fleet.begin(2, both, max_tokens=5)) == [200, 402]


async def test_a_second_up_on_a_folder_takes_over_when_the_first_stops(tmp_path, server):
    async with Fleet(tmp_path) as fleet:
        await fleet.decide(PRICE, budget("3"))
        first = await fleet.enter_context(Role("up", tmp_path / "api", in_front_of(server))).healthy()
        await asyncio.to_thread(first.wait_for_output, "Ready")
        second = fleet.enter_context(Role("up", tmp_path / "api", in_front_of(server)))
        await asyncio.to_thread(second.wait_for_output, "Ready")
        assert (await fleet.chat(first, max_tokens=5)).status == 200
        assert await asyncio.to_thread(first.stop) == 0
        assert await statuses(fleet.begin(3, second, max_tokens=5)) == [200, 200, 402]
        assert await asyncio.to_thread(second.stop) == 0
        assert fleet.books.value("SELECT sum(cost) FROM calls") == 3


async def test_a_killed_proxys_calls_count_until_the_ledger_has_them(tmp_path, server):
    async with Fleet(tmp_path, edge={"hold_lease_s": 2}) as fleet:
        await fleet.decide(PRICE, budget("3"))
        await fleet.start_coordinator()
        doomed = await fleet.enter_context(Role("proxy", tmp_path / "gpu", in_front_of(server, fleet))).healthy()
        answer = hold_replies(server)
        calls = fleet.begin(3, doomed, max_tokens=5)
        await eventually(lambda: server.in_flight == 3)
        doomed.kill()
        await asyncio.gather(*calls, return_exceptions=True)
        answer.set()
        await fleet.stop_coordinator()
        await fleet.start_coordinator()
        other = await fleet.add_proxy(remote(server))
        refused = await fleet.chat(other, max_tokens=5)
        assert (refused.status, await balance(fleet, fleet)) == (402, (0, 3))
        assert "0.00 of 3.00 USD, and calls whose proxy has died may have cost 3.00 more" in refused.message

        # Starting on its folder records them. No worker is running, so only the ledger itself can free the money.
        async with RunningProxy(doomed.home, remote(server)):
            fleet.book()
        assert fleet.books.value("SELECT count(*) FROM calls WHERE outcome = 'interrupted'") == 3
        assert await balance(fleet, fleet) == (fleet.books.value("SELECT sum(cost) FROM calls"), 0)
