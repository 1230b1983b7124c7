"""Slots that this proxy keeps for calls which other proxies are about to forward."""

import asyncio
import hmac
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

import msgspec

from fleetmeter_core.coordination import Hold
from fleetmeter_core.deployments import Offer
from fleetmeter_core.keys import Headers, presented_secrets
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.peers import Kept, Release, Reserve
from fleetmeter_producers.proxy.admission.pools import Pools
from fleetmeter_producers.proxy.admission.queue import Gate

# Long enough to send the largest request over a slow network.
CLAIM_WITHIN_S = 15

_decode = msgspec.json.Decoder[Reserve | Release](Reserve | Release).decode


@dataclass
class Reservation:
    caller: Caller
    gate: Gate
    hold: Hold | None
    lapse: asyncio.TimerHandle
    arrived: float


class Reservations:
    def __init__(self, pools: Pools, usable: Callable[[str, Sequence[Offer]], Sequence[Offer]]) -> None:
        self._pools = pools
        self._usable = usable
        self._by_id: dict[str, Reservation] = {}
        self.renew_token()

    def renew_token(self) -> None:
        """Peers learn the token from the edge, so a new one shuts out a node whose key was revoked."""
        self.token = secrets.token_urlsafe(24)

    async def serve(self, headers: Headers, body: bytes) -> bytes:
        if not any(hmac.compare_digest(secret, self.token.encode()) for secret in presented_secrets(headers)):
            raise Refusal(401, "not_a_peer", "Only the fleet's own proxies may reserve slots.")
        try:
            request = _decode(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, "invalid_request", str(error)) from None
        if isinstance(request, Release):
            self._release(request.id)
            return msgspec.json.encode(Kept())
        return msgspec.json.encode(await self._reserve(request))

    def caller(self, reservation_id: str) -> Caller:
        reservation = self._by_id.get(reservation_id)
        if reservation is None:
            raise Refusal(
                503, "reservation_lapsed", "The slot that was kept for this call has lapsed.", retry_after_s=1
            )
        return reservation.caller._replace(waited_s=monotonic() - reservation.arrived)

    def claim(self, reservation_id: str) -> Reservation | None:
        reservation = self._by_id.pop(reservation_id, None)
        if reservation is not None:
            reservation.lapse.cancel()
        return reservation

    async def _reserve(self, request: Reserve) -> Kept:
        arrived = monotonic() - request.waited_s
        offers = self._usable(request.tenant, request.offers)
        if not offers:
            raise Refusal(503, "model_unavailable", "This proxy cannot serve the model now.")
        gate = self._pools.try_enter(offers)
        if gate is None and request.wait_s:
            gate = await self._wait(request, offers)
        if gate is None:
            return Kept()
        self._release(request.id)
        lapse = asyncio.get_running_loop().call_later(CLAIM_WITHIN_S, self._release, request.id)
        caller = Caller(request.tenant, request.job, request.id)
        self._by_id[request.id] = Reservation(caller, gate, request.hold, lapse, arrived)
        return Kept(offer=gate.offer)

    async def _wait(self, request: Reserve, offers: Sequence[Offer]) -> Gate | None:
        with self._pools.join(request.tenant, offers, for_peer=True) as waiter:
            await asyncio.wait([waiter.turn], timeout=request.wait_s)
            return waiter.take()

    def _release(self, reservation_id: str) -> None:
        if reservation := self.claim(reservation_id):
            self._pools.leave(reservation.gate)
