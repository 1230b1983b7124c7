"""Grants reservations, refuses them, or keeps them waiting while other reservations are in the way."""

import asyncio
import bisect
from dataclasses import dataclass
from datetime import UTC, date, datetime
from time import monotonic

from fleetmeter_control.coordinator.balances import Balances
from fleetmeter_core.budgets import name_of, resets_at, worst_case_picos
from fleetmeter_core.coordination import RESERVATION_WAIT_MAX_S, Reservation, ReservationReply, ReservationRequest
from fleetmeter_core.policy import Policy, SpendLimit
from fleetmeter_core.price_book import PriceBook, from_picos
from fleetmeter_core.text import money_text


@dataclass(eq=False)
class _Waiting:
    arrived: float
    granted: ReservationReply
    reservation: Reservation
    reply: asyncio.Future[ReservationReply]


class Authorizer:
    def __init__(self, balances: Balances, currency: str) -> None:
        self.policy = Policy()
        self.price_book = PriceBook(())
        self._balances, self.currency = balances, currency
        # Oldest first.
        self._waiting: list[_Waiting] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def quote(self, request: ReservationRequest) -> ReservationReply:
        """The reservation that the call would need, or its refusal if it has no price anywhere."""
        now = datetime.now(UTC)
        costs = [
            worst_case_picos(
                self.price_book,
                request.tenant,
                deployment,
                request.token_bound,
                context_window=self.policy.describe(deployment).context_window,
                now=now,
            )
            for deployment in request.deployments
        ]
        priced = [cost for cost in costs if cost is not None]
        if not priced:
            deployment = request.deployments[0]
            message = (
                f"Tenant {request.tenant} has a budget, and {deployment.provider}/{deployment.model} has no price "
                "to count against it. An admin can set one with `fleetmeter provider model`."
            )
            return ReservationReply(refusal=(403, "model_not_priced", message))
        reservation = Reservation(id=request.id, tenant=request.tenant, job=request.job, picos=max(priced))
        return ReservationReply(
            reservation=reservation, unpriced=[index for index, cost in enumerate(costs) if cost is None]
        )

    async def decide(
        self, request: ReservationRequest, quote: ReservationReply, on_wait: asyncio.Event
    ) -> ReservationReply:
        if quote.reservation is None:
            return quote
        if reply := self._judge(quote.reservation, quote, self._today()):
            return reply
        waiting = _Waiting(monotonic() - request.waited_s, quote, quote.reservation, asyncio.Future())
        bisect.insort(self._waiting, waiting, key=lambda other: other.arrived)
        on_wait.set()
        try:
            await asyncio.wait([waiting.reply], timeout=min(request.wait_s, RESERVATION_WAIT_MAX_S))
        finally:
            if not waiting.reply.done():
                self._waiting.remove(waiting)
        return waiting.reply.result() if waiting.reply.done() else ReservationReply()

    def review(self) -> None:
        """Judge the waiting calls again, after anything that may have freed money or spent it."""
        if not self._waiting:
            return
        today = self._today()
        try:
            for waiting in self._waiting:
                if reply := self._judge(waiting.reservation, waiting.granted, today):
                    waiting.reply.set_result(reply)
        finally:
            self._waiting = [waiting for waiting in self._waiting if not waiting.reply.done()]

    def _judge(self, reservation: Reservation, granted: ReservationReply, today: date) -> ReservationReply | None:
        """A call may go if money would be left even should all before it cost their worst. None means wait."""
        if self._balances.is_closed(reservation.id):
            return ReservationReply()
        blocked = False
        # A call that costs nothing can pass no limit.
        for budget in self.policy.budgets_for(reservation.tenant, reservation.job) if reservation.picos else ():
            balance, limit = self._balances.of(budget, today), budget.limit_picos
            if balance is not None and balance.spent >= limit:
                return ReservationReply(
                    refusal=(402, "budget_exceeded", self._spent_message(budget, balance.spent, today))
                )
            blocked |= balance is None or sum(balance) >= limit
        if blocked:
            return None
        self._balances.reserve([reservation], monotonic())
        return granted

    def _spent_message(self, budget: SpendLimit, spent_picos: int, today: date) -> str:
        reset = resets_at(budget, today, self._balances.zone)
        spent, limit = (money_text(from_picos(picos)) for picos in (spent_picos, budget.limit_picos))
        outlook = f"It resets at {reset.isoformat()}." if reset else "It does not reset."
        return f"The {name_of(budget)} is spent: {spent} of {limit} {self.currency}. {outlook}"

    def _today(self) -> date:
        return datetime.now(self._balances.zone).date()
