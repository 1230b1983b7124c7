"""Money that the coordinator has reserved for this proxy's calls."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Sequence
from time import monotonic
from weakref import WeakValueDictionary

from fleetmeter_core.budgets import Account
from fleetmeter_core.coordination import (
    RESERVATION_PATH,
    RESERVATION_WAIT_MAX_S,
    Reservation,
    ReservationReply,
    ReservationRequest,
    TokenBound,
)
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.client import NoAnswer
from fleetmeter_producers.proxy.admission.link import CoordinatorLink

ANSWER_TIMEOUT_S = 3
ASKING_AT_ONCE = 16


class Reservations:
    def __init__(self, link: CoordinatorLink, waiting_max: int) -> None:
        # Heartbeats renew the first, and carry the second until the coordinator has acknowledged it.
        self.open: dict[str, Reservation] = {}
        self.settled: dict[str, Call | None] = {}
        self._link = link
        self._failed_at = 0.0
        self.waiting_max = waiting_max
        self._waiting: Counter[str] = Counter()
        self._turns: WeakValueDictionary[Account, asyncio.Semaphore] = WeakValueDictionary()

    async def take(
        self,
        caller: Caller,
        token_bound: TokenBound,
        deployments: Sequence[Deployment],
        *,
        call_id: str | None = None,
        user: str | None = None,
        arrived: float,
        deadline: float,
    ) -> tuple[Reservation, set[Deployment]]:
        """Wait for a reservation that covers any of the deployments. Also return those that have no price."""
        if self._waiting[caller.tenant] >= (waiting_max := max(self.waiting_max, 1)):
            message = f"{waiting_max} calls of tenant {caller.tenant} are waiting for its budget already."
            raise Refusal(429, "queue_full", message, retry_after_s=1)
        request = ReservationRequest(
            id=secrets.token_hex(12),
            tenant=caller.tenant,
            job=caller.job,
            token_bound=token_bound,
            deployments=list(deployments),
        )
        self._waiting[caller.tenant] += 1
        try:
            began = monotonic()
            async with self._turns_of(caller):
                # The coordinator failed a call ahead of this one, and would take as long to fail each of the rest.
                if self._failed_at > began:
                    raise _coordinator_unavailable(caller.tenant)
                reply = await self._ask_until_answered(request, arrived, deadline)
        except BaseException:
            # The coordinator may have granted it, with the reply still on its way.
            self.settle(request.id, None)
            raise
        finally:
            self._waiting[caller.tenant] -= 1
        if reply.reservation is None:
            assert reply.refusal
            raise Refusal(*reply.refusal)
        self.open[request.id] = reply.reservation
        return reply.reservation, {deployments[index] for index in reply.unpriced}

    def settle(self, reservation_id: str, call: Call | None) -> None:
        self.open.pop(reservation_id, None)
        if call is not None or self._link.in_touch:
            self.settled[reservation_id] = call
            self._link.news.set()

    def release(self, reservation: Reservation | None) -> None:
        """No call was made."""
        if reservation is not None:
            self.settle(reservation.id, None)

    def hand_over(self, reservation: Reservation, peer: str) -> None:
        """The peer settles it. Doing that from here could free the money before the peer has reported the cost."""
        self.open.pop(reservation.id, None)

    def budgets_of(self, caller: Caller, user: str | None) -> list[SpendLimit]:
        """The budgets that a call must pass. `user` is the one that its body names."""
        return self._link.policy.budgets_for(caller.tenant, caller.job)

    def _turns_of(self, caller: Caller) -> asyncio.Semaphore:
        """Calls under the same budgets wait for the same money, so only the oldest few need to ask the coordinator."""
        budgets = self._link.policy.budgets_for(caller.tenant, caller.job)
        account = Account(caller.tenant, caller.job if any(budget.job for budget in budgets) else None)
        return self._turns.setdefault(account, asyncio.Semaphore(ASKING_AT_ONCE))

    async def _ask_until_answered(
        self, request: ReservationRequest, arrived: float, deadline: float
    ) -> ReservationReply:
        while True:
            request.waited_s = monotonic() - arrived
            request.wait_s = min(max(deadline - monotonic(), 0), RESERVATION_WAIT_MAX_S)
            try:
                reply = await self._link.post(
                    RESERVATION_PATH, request, ReservationReply, timeout_s=request.wait_s + ANSWER_TIMEOUT_S
                )
            except NoAnswer:
                self._failed_at = monotonic()
                raise _coordinator_unavailable(request.tenant) from None
            if reply.reservation or reply.refusal:
                return reply
            if monotonic() >= deadline:
                message = (
                    f"Calls in flight held the rest of tenant {request.tenant}'s budget for {deadline - arrived:g} s. "
                    "A lower max_tokens lets more run at once."
                )
                raise Refusal(503, "queue_timeout", message, outcome="queue_timeout", retry_after_s=1)


def _coordinator_unavailable(tenant: str) -> Refusal:
    message = f"Tenant {tenant} has a budget, and the coordinator that keeps it cannot be reached."
    return Refusal(503, "edge_unavailable", message, retry_after_s=1)
