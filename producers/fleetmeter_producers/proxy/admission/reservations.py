"""Money that the edge holds for this proxy's calls."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Sequence
from time import monotonic
from weakref import WeakValueDictionary

from fleetmeter_core.budgets import Account
from fleetmeter_core.coordination import HOLD_PATH, HOLD_WAIT_MAX_S, Extent, Hold, HoldReply, HoldRequest
from fleetmeter_core.deployments import Offer
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.client import NoAnswer
from fleetmeter_producers.proxy.admission.link import EdgeLink

ANSWER_TIMEOUT_S = 3
ASKING_AT_ONCE = 16


class Holds:
    def __init__(self, link: EdgeLink, waiting_max: int) -> None:
        # Reports renew the first, and carry the second until the edge has acknowledged it.
        self.open: dict[str, Hold] = {}
        self.settled: dict[str, Call | None] = {}
        self._link = link
        self._failed_at = 0.0
        self._waiting_max = max(waiting_max, 1)
        self._waiting: Counter[str] = Counter()
        self._turns: WeakValueDictionary[Account, asyncio.Semaphore] = WeakValueDictionary()

    async def take(
        self, caller: Caller, extent: Extent, offers: Sequence[Offer], *, arrived: float, deadline: float
    ) -> tuple[Hold, set[Offer]]:
        """Wait for a hold that covers any of the offers. Those that come back with it have no price, and are barred."""
        if self._waiting[caller.tenant] >= self._waiting_max:
            message = f"{self._waiting_max} calls of tenant {caller.tenant} are waiting for its budget already."
            raise Refusal(429, "queue_full", message, retry_after_s=1)
        request = HoldRequest(
            id=secrets.token_hex(12), tenant=caller.tenant, job=caller.job, extent=extent, offers=list(offers)
        )
        self._waiting[caller.tenant] += 1
        try:
            began = monotonic()
            async with self._turns_of(caller):
                # The edge failed a call ahead of this one, and would take as long to fail each of the rest.
                if self._failed_at > began:
                    raise _edge_unavailable(caller.tenant)
                reply = await self._ask_until_answered(request, arrived, deadline)
        except BaseException:
            # The edge may have granted it, with the reply still on its way.
            self.settle(request.id, None)
            raise
        finally:
            self._waiting[caller.tenant] -= 1
        if reply.hold is None:
            assert reply.refusal
            raise Refusal(*reply.refusal)
        self.open[request.id] = reply.hold
        return reply.hold, {offers[index] for index in reply.unpriced}

    def settle(self, hold_id: str, call: Call | None) -> None:
        self.open.pop(hold_id, None)
        if call is not None or self._link.in_touch:
            self.settled[hold_id] = call
            self._link.news.set()

    def release(self, hold: Hold | None) -> None:
        """No call was made."""
        if hold is not None:
            self.settle(hold.id, None)

    def _turns_of(self, caller: Caller) -> asyncio.Semaphore:
        """Calls under the same budgets wait for the same money, so only the oldest few need to ask the edge."""
        budgets = self._link.policy.budgets_for(caller.tenant, caller.job)
        account = Account(caller.tenant, caller.job if any(budget.job for budget in budgets) else None)
        return self._turns.setdefault(account, asyncio.Semaphore(ASKING_AT_ONCE))

    async def _ask_until_answered(self, request: HoldRequest, arrived: float, deadline: float) -> HoldReply:
        while True:
            request.waited_s = monotonic() - arrived
            request.wait_s = min(max(deadline - monotonic(), 0), HOLD_WAIT_MAX_S)
            try:
                reply = await self._link.post(
                    HOLD_PATH, request, HoldReply, timeout_s=request.wait_s + ANSWER_TIMEOUT_S
                )
            except NoAnswer:
                self._failed_at = monotonic()
                raise _edge_unavailable(request.tenant) from None
            if reply.hold or reply.refusal:
                return reply
            if monotonic() >= deadline:
                message = (
                    f"Calls in flight held the rest of tenant {request.tenant}'s budget for {deadline - arrived:g} s. "
                    "A lower max_tokens lets more run at once."
                )
                raise Refusal(503, "queue_timeout", message, outcome="queue_timeout", retry_after_s=1)


def _edge_unavailable(tenant: str) -> Refusal:
    message = f"Tenant {tenant} has a budget, and the edge that keeps it cannot be reached."
    return Refusal(503, "edge_unavailable", message, retry_after_s=1)
