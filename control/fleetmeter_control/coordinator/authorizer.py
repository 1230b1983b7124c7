"""Grants reservations, refuses them, or keeps them waiting while other reservations are in the way."""

import asyncio
import bisect
from dataclasses import dataclass
from datetime import date
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from fleetmeter_control.coordinator.balances import Balance, Balances
from fleetmeter_core.budgets import name_of, payer_of, resets_at
from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.coordination import RESERVATION_WAIT_MAX_S, Reservation, ReservationReply, ReservationRequest
from fleetmeter_core.policy import Policy, SpendLimit
from fleetmeter_core.price_book import PriceBook, from_picos
from fleetmeter_core.text import money_text
from fleetmeter_core.worst_case import worst_case_picos


class Quote(NamedTuple):
    """The replies that would grant a call."""

    anywhere: ReservationReply
    # For when its budget is spent, if some servers cost nothing.
    only_free: ReservationReply | None = None


@dataclass(eq=False)
class _Waiting:
    arrived: float
    quote: Quote
    proxy: str | None
    reply: asyncio.Future[ReservationReply]


class Authorizer:
    def __init__(self, balances: Balances, currency: str) -> None:
        self.policy = Policy()
        self.price_book = PriceBook(())
        self.balances, self.currency = balances, currency
        # Oldest first.
        self._waiting: list[_Waiting] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def quote(self, request: ReservationRequest) -> Quote:
        """The reservation that the call would need, or its refusal if it has no price anywhere."""
        now = fleet_clock.now()
        tenant = payer_of(request, self.policy.reassignments, now)
        costs = [
            worst_case_picos(
                self.price_book,
                tenant,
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
                f"Tenant {tenant} has a budget, and {deployment.provider}/{deployment.model} has no price "
                "to count against it, or no rate for an option that this request chooses. "
                "An admin can set one with `fleetmeter provider model`."
            )
            return Quote(ReservationReply(refusal=(403, "model_not_priced", message)))
        reservation = Reservation(
            id=request.id,
            tenant=tenant,
            job=request.job,
            user=request.user,
            key_id=request.key_id,
            call_id=request.call_id,
            picos=max(priced),
        )
        unpriced = [index for index, cost in enumerate(costs) if cost is None]
        anywhere = ReservationReply(reservation=reservation, unpriced=unpriced)
        # A server is left out whole, since it may answer with any of its models that the request lists.
        servers = [deployment.server for deployment in request.deployments]
        paid = {server for server, cost in zip(servers, costs, strict=True) if cost != 0}
        barred = [index for index, server in enumerate(servers) if server in paid]
        if len(barred) == len(servers):
            return Quote(anywhere)
        return Quote(anywhere, ReservationReply(reservation=replace(reservation, picos=0), unpriced=barred))

    async def decide(self, request: ReservationRequest, quote: Quote, on_wait: asyncio.Event) -> ReservationReply:
        if reply := self._answer(quote, request.proxy, self._today()):
            return reply
        waiting = _Waiting(monotonic() - request.waited_s, quote, request.proxy, asyncio.Future())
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
                if reply := self._answer(waiting.quote, waiting.proxy, today):
                    waiting.reply.set_result(reply)
        finally:
            self._waiting = [waiting for waiting in self._waiting if not waiting.reply.done()]

    def dismiss(self) -> None:
        """Have the waiting calls asked for again, of whoever is the coordinator by then."""
        while self._waiting:
            self._waiting.pop().reply.set_result(ReservationReply())

    def _answer(self, quote: Quote, proxy: str | None, today: date) -> ReservationReply | None:
        reply = self._judge(quote.anywhere, proxy, today)
        return self._judge(quote.only_free, proxy, today) if reply and reply.refusal and quote.only_free else reply

    def _judge(self, granted: ReservationReply, proxy: str | None, today: date) -> ReservationReply | None:
        """A call may go if money would be left even should all before it cost their worst. None means wait."""
        if (reservation := granted.reservation) is None:
            return granted
        if self.balances.is_closed(reservation.id):
            return ReservationReply()
        # The proxy asks again if an answer was lost.
        if self.balances.covers(reservation):
            return granted
        budgets = self.policy.budgets_for(reservation.tenant, reservation.job, reservation.user, reservation.key_id)
        # A new key waits until the balances know whose budgets it shares.
        key_id = reservation.key_id or ""
        blocked = self.policy.key_lines.get(key_id) != self.balances.key_lines.get(key_id)
        # A call that costs nothing can pass no limit.
        for budget in budgets if reservation.picos else ():
            balance, limit = self.balances.of(budget, today), budget.limit_picos
            if balance is not None and balance.spent + balance.lost >= limit:
                return ReservationReply(refusal=(402, "budget_exceeded", self._spent_message(budget, balance, today)))
            blocked |= balance is None or sum(balance) >= limit or self.balances.may_lack_spend
        if blocked:
            return None
        self.balances.reserve([reservation], proxy, monotonic())
        return granted

    def _spent_message(self, budget: SpendLimit, balance: Balance, today: date) -> str:
        reset = resets_at(budget, today, self.balances.zone)
        amounts = [from_picos(picos) for picos in (balance.spent, balance.lost, budget.limit_picos)]
        spent, lost, limit = (money_text(it, self.currency, like=amounts[-1]) for it in amounts)
        held = f", and calls whose proxy has died may have cost {lost} more" if balance.lost else ""
        outlook = f"It resets at {reset.isoformat()}." if reset else "It does not reset."
        return f"The {name_of(budget)} is spent: {spent} of {limit} {self.currency}{held}. {outlook}"

    def _today(self) -> date:
        return fleet_clock.now().astimezone(self.balances.zone).date()
