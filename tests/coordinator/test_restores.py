"""A ledger that has gone back gives no money out a second time."""

import asyncio
from datetime import timedelta

import pytest

from fleetmeter_control.backups import Restore, back_up
from fleetmeter_warehouse.ledger import catch_up
from tests.coordinator.roles import PRICE, balance, becomes
from tests.support.fleets import budget, remote, statuses


@pytest.mark.parametrize("is_finished", [True, False], ids=["finished", "killed"])
async def test_budgeted_calls_wait_until_a_restore_has_read_the_later_calls(fleet, server, monkeypatch, is_finished):
    await fleet.decide(PRICE, budget("3"))
    books, place = fleet.books, str(fleet.folder / "backup")
    back_up(books.ledger, books.settings, place)
    proxy = await fleet.add_proxy(remote(server))
    assert await statuses(fleet.begin(2, proxy, max_tokens=5)) == [200, 200]
    fleet.book()
    await becomes(lambda: balance(fleet, fleet), (2, 0))

    Restore.of(books.settings, place).run()
    await becomes(lambda: balance(fleet, fleet), (0, 0))
    calls = fleet.begin(3, proxy, max_tokens=5)
    assert (await fleet.chat(proxy, tenant="other")).status == 200
    assert not (await asyncio.wait(calls, timeout=0.3))[0]

    if not is_finished:
        monkeypatch.setattr(catch_up, "CATCH_UP_MAX", timedelta(0))
    fleet.book()
    if is_finished:
        catch_up.note_caught_up(books.ledger)
    assert await statuses(calls) == [200, 402, 402]
