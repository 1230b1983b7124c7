"""Grants holds, refuses them, or keeps them waiting while other holds are in the way."""

import asyncio
import bisect
from dataclasses import dataclass
from datetime import UTC, date, datetime
from time import monotonic

from fleetmeter_control.coordinator.balances import Balances
from fleetmeter_core.budgets import name_of, resets_at, worst_case_picos
from fleetmeter_core.coordination import HOLD_WAIT_MAX_S, Hold, HoldReply, HoldRequest
from fleetmeter_core.events.admission import Budget
from fleetmeter_core.policy import Policy
from fleetmeter_core.price_book import PriceBook, from_picos
from fleetmeter_core.text import money_text


@dataclass(eq=False)
class _Waiting:
    arrived: float
    granted: HoldReply
    hold: Hold
    reply: asyncio.Future[HoldReply]


class Desk:
    def __init__(self, balances: Balances, currency: str) -> None:
        self.policy = Policy()
        self.price_book = PriceBook(())
        self._balances, self._currency = balances, currency
        # Oldest first.
        self._waiting: list[_Waiting] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def quote(self, request: HoldRequest) -> HoldReply:
        """The hold that the call would need, or its refusal if it has no price anywhere."""
        now = datetime.now(UTC)
        costs = [
            worst_case_picos(
                self.price_book,
                request.tenant,
                offer,
                request.extent,
                context_window=self.policy.describe(offer).context_window,
                now=now,
            )
            for offer in request.offers
        ]
        priced = [cost for cost in costs if cost is not None]
        if not priced:
            offer = request.offers[0]
            message = (
                f"Tenant {request.tenant} has a budget, and {offer.provider}/{offer.model} has no price to count "
                "against it. An admin can set one with `fleetmeter provider model`."
            )
            return HoldReply(refusal=(403, "model_not_priced", message))
        hold = Hold(id=request.id, tenant=request.tenant, job=request.job, picos=max(priced))
        return HoldReply(hold=hold, unpriced=[index for index, cost in enumerate(costs) if cost is None])

    async def decide(self, request: HoldRequest, quote: HoldReply, on_wait: asyncio.Event) -> HoldReply:
        if quote.hold is None:
            return quote
        if reply := self._judge(quote.hold, quote, self._today()):
            return reply
        waiting = _Waiting(monotonic() - request.waited_s, quote, quote.hold, asyncio.Future())
        bisect.insort(self._waiting, waiting, key=lambda other: other.arrived)
        on_wait.set()
        try:
            await asyncio.wait([waiting.reply], timeout=min(request.wait_s, HOLD_WAIT_MAX_S))
        finally:
            if not waiting.reply.done():
                self._waiting.remove(waiting)
        return waiting.reply.result() if waiting.reply.done() else HoldReply()

    def review(self) -> None:
        """Judge the waiting calls again, after anything that may have freed money or spent it."""
        if not self._waiting:
            return
        today = self._today()
        try:
            for waiting in self._waiting:
                if reply := self._judge(waiting.hold, waiting.granted, today):
                    waiting.reply.set_result(reply)
        finally:
            self._waiting = [waiting for waiting in self._waiting if not waiting.reply.done()]

    def _judge(self, hold: Hold, granted: HoldReply, today: date) -> HoldReply | None:
        """A call may go if money would be left even should all before it cost their worst. None means wait."""
        if self._balances.is_closed(hold.id):
            return HoldReply()
        blocked = False
        for budget in self.policy.budgets_for(hold.tenant, hold.job):
            balance, limit = self._balances.of(budget, today), budget.limit_picos
            if balance is not None and balance.spent >= limit:
                return HoldReply(refusal=(402, "budget_exceeded", self._spent_message(budget, balance.spent, today)))
            blocked |= balance is None or balance.spent + balance.unsure + (balance.held if hold.picos else 0) >= limit
        if blocked:
            return None
        self._balances.hold([hold], monotonic())
        return granted

    def _spent_message(self, budget: Budget, spent_picos: int, today: date) -> str:
        reset = resets_at(budget, today, self._balances.zone)
        spent, limit = (money_text(from_picos(picos)) for picos in (spent_picos, budget.limit_picos))
        outlook = f"It resets at {reset.isoformat()}." if reset else "It does not reset."
        return f"The {name_of(budget)} is spent: {spent} of {limit} {self._currency}. {outlook}"

    def _today(self) -> date:
        return datetime.now(self._balances.zone).date()
