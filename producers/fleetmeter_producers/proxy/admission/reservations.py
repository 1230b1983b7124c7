"""Money that the coordinator has reserved for this proxy's calls."""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import Sequence
from time import monotonic
from weakref import WeakValueDictionary

from fleetmeter_core.budgets import Account, account_of
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.coordination import (
    LEASE_S,
    RESERVATION_PATH,
    RESERVATION_WAIT_MAX_S,
    TAKEOVER_WAIT_S,
    Heartbeat,
    Reservation,
    ReservationReply,
    ReservationRequest,
    TokenBound,
)
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.policy import SpendLimit
from fleetmeter_core.reassignments import tenant_after
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.client import NoAnswer
from fleetmeter_producers.proxy.admission.link import CoordinatorLink

ANSWER_TIMEOUT_S = 3
ASKING_AT_ONCE = 16
RETRY_S = 0.1


class Reservations:
    def __init__(self, link: CoordinatorLink, waiting_max: int) -> None:
        # Heartbeats renew the first, and carry the second until the coordinator has acknowledged it.
        self.open: dict[str, Reservation] = {}
        self.settled: dict[str, Call | None] = {}
        self.handed_over: dict[str, str] = {}
        # What the coordinator has acknowledged and may not have saved yet, with when.
        self._latest: deque[tuple[float, dict[str, Call | None]]] = deque()
        self._link = link
        self.waiting_max = waiting_max
        self._waiting: Counter[str] = Counter()
        self._turns: WeakValueDictionary[frozenset[Account], asyncio.Semaphore] = WeakValueDictionary()

    async def take(
        self,
        caller: Caller,
        token_bound: TokenBound,
        deployments: Sequence[Deployment],
        *,
        call_id: str,
        user: str | None,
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
            user=caller.labels.get("user") or user,
            key_id=caller.key_id,
            call_id=call_id,
            proxy=self._link.proxy,
            token_bound=token_bound,
            deployments=list(deployments),
        )
        self._waiting[caller.tenant] += 1
        try:
            async with self._turns_of(caller, user):
                reply = await self._ask_until_answered(request, arrived, deadline)
        except BaseException:
            # The coordinator may have granted it, with the reply still on its way.
            if request.waited_s:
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
        self.settled[reservation_id] = call
        self._link.news.set()

    def acknowledge(self, heartbeat: Heartbeat) -> None:
        for reservation_id in heartbeat.settled:
            self.settled.pop(reservation_id, None)
        for reservation_id in heartbeat.handed_over:
            del self.handed_over[reservation_id]
        if heartbeat.settled:
            self._latest.append((monotonic(), heartbeat.settled))
        # A coordinator saves its journal before each renewal, and answers only within a lease of the last.
        while self._latest and self._latest[0][0] < self._link.answered_at - 2 * LEASE_S:
            self._latest.popleft()

    def repeat_latest(self) -> None:
        """For a new coordinator, which counts once what it already knows."""
        while self._latest:
            self.settled |= self._latest.popleft()[1]

    def release(self, reservation: Reservation | None) -> None:
        """No call was made."""
        if reservation is not None:
            self.settle(reservation.id, None)

    def hand_over(self, reservation: Reservation, peer: str) -> None:
        """The peer settles it. Doing that from here could free the money before the peer has reported the cost."""
        self.open.pop(reservation.id, None)
        self.handed_over[reservation.id] = peer

    def budgets_of(self, caller: Caller, user: str | None) -> list[SpendLimit]:
        """The budgets that a call must pass. `user` is the one that its body names."""
        policy, job, user, key_id = self._link.policy, caller.job, caller.labels.get("user") or user, caller.key_id
        if caller.tenant not in policy.budgeted_tenants:
            return []
        tenant = tenant_after(policy.reassignments, caller.tenant, fleet_clock.now(), job=job, user=user, key_id=key_id)
        return policy.budgets_for(tenant, job, user, key_id)

    def _turns_of(self, caller: Caller, user: str | None) -> asyncio.Semaphore:
        """Calls under the same budgets wait for the same money, so only the oldest few need to ask the coordinator."""
        accounts = frozenset(map(account_of, self.budgets_of(caller, user)))
        return self._turns.setdefault(accounts, asyncio.Semaphore(ASKING_AT_ONCE))

    async def _ask_until_answered(
        self, request: ReservationRequest, arrived: float, deadline: float
    ) -> ReservationReply:
        answered_at = monotonic()
        while await self._link.wait_for_touch(deadline):
            request.waited_s = monotonic() - arrived
            request.wait_s = min(max(deadline - monotonic(), 0), RESERVATION_WAIT_MAX_S)
            try:
                reply = await self._link.post(
                    RESERVATION_PATH, request, ReservationReply, timeout_s=request.wait_s + ANSWER_TIMEOUT_S
                )
            except NoAnswer:
                reply = None
            if reply is None or reply.coordinator not in (None, self._link.coordinator):
                if monotonic() >= min(deadline, answered_at + TAKEOVER_WAIT_S):
                    break
                # The heartbeat finds the new coordinator.
                self._link.news.set()
                await asyncio.sleep(RETRY_S)
                continue
            answered_at = monotonic()
            if reply.reservation or reply.refusal:
                return reply
            if monotonic() >= deadline:
                message = (
                    f"Calls in flight held the rest of tenant {request.tenant}'s budget for {deadline - arrived:g} s. "
                    "A lower max_tokens lets more run at once."
                )
                raise Refusal(503, "queue_timeout", message, outcome="queue_timeout", retry_after_s=1)
        message = f"Tenant {request.tenant} has a budget, and the coordinator that keeps it cannot be reached."
        raise Refusal(503, "edge_unavailable", message, retry_after_s=1)
