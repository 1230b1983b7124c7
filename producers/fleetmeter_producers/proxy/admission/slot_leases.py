"""Slots that this proxy keeps for calls which other proxies are about to forward."""

import asyncio
import hmac
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic

import msgspec

from fleetmeter_core.coordination import Reservation
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.dimensions import LABELS
from fleetmeter_core.keys import Headers, presented_secrets
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.proxy.admission.peers import (
    CALL_ID_HEADER,
    LEASE_HEADER,
    OTHER_SERVER_HEADER,
    LeaseRelease,
    LeaseReply,
    LeaseRequest,
)
from fleetmeter_producers.proxy.admission.pools import Pools
from fleetmeter_producers.proxy.admission.queue import Gate

# Long enough to send the largest request over a slow network.
CLAIM_WITHIN_S = 15

_CALL_ID = re.compile(rb"[0-9a-f]{24}")
_decode = msgspec.json.Decoder[LeaseRequest | LeaseRelease](LeaseRequest | LeaseRelease).decode


@dataclass
class SlotLease:
    caller: Caller
    gate: Gate
    reservation: Reservation | None
    lapse: asyncio.TimerHandle
    arrived: float


class SlotLeases:
    def __init__(self, pools: Pools, allows: Callable[[str, Deployment], bool]) -> None:
        self._pools = pools
        self._allows = allows
        self.draining = False
        self._by_id: dict[str, SlotLease] = {}
        self.renew_token()

    @property
    def unclaimed(self) -> int:
        return len(self._by_id)

    def renew_token(self) -> None:
        """Peers learn the token from the coordinator, so a new one shuts out a node whose key was revoked."""
        self.token = secrets.token_urlsafe(24)

    async def serve(self, headers: Headers, body: bytes) -> bytes:
        if not any(hmac.compare_digest(secret, self.token.encode()) for secret in presented_secrets(headers)):
            raise Refusal(401, "not_a_peer", "Only the fleet's own proxies may reserve slots.")
        try:
            request = _decode(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, "invalid_request", str(error)) from None
        if isinstance(request, LeaseRelease):
            self._release(request.id)
            return msgspec.json.encode(LeaseReply())
        return msgspec.json.encode(await self._request_lease(request))

    def caller(self, headers: Headers) -> Caller:
        lease = self._by_id.get(headers[LEASE_HEADER].decode(errors="replace"))
        if lease is None:
            raise Refusal(
                503, "reservation_lapsed", "The slot that was kept for this call has lapsed.", retry_after_s=1
            )
        call_id = headers.get(CALL_ID_HEADER, b"")
        return msgspec.structs.replace(
            lease.caller,
            waited_s=monotonic() - lease.arrived,
            call_id=call_id.decode() if _CALL_ID.fullmatch(call_id) else None,
            has_other_server=OTHER_SERVER_HEADER in headers,
        )

    def claim(self, lease_id: str) -> SlotLease | None:
        lease = self._by_id.pop(lease_id, None)
        if lease is not None:
            lease.lapse.cancel()
        return lease

    async def _request_lease(self, request: LeaseRequest) -> LeaseReply:
        arrived = monotonic() - request.waited_s
        gate = self._pools.free_gate(self._usable(request))
        if gate and (request.running_below is None or gate.server.used < request.running_below):
            gate.enter()
        else:
            gate = await self._wait(request) if request.wait_s else None
        if gate is None:
            return LeaseReply()
        self._release(request.id)
        lapse = asyncio.get_running_loop().call_later(CLAIM_WITHIN_S, self._release, request.id)
        # A peer of a later release may send labels that this one does not know.
        labels = {name: value for name, value in request.labels.items() if name in LABELS and name != "job"}
        caller = Caller(request.tenant, request.job, request.id, labels=labels)
        self._by_id[request.id] = SlotLease(caller, gate, request.reservation, lapse, arrived)
        return LeaseReply(deployment=gate.deployment)

    def _usable(self, request: LeaseRequest) -> Sequence[Deployment]:
        asked = {(deployment.upstream, deployment.model) for deployment in request.deployments}
        own = [
            deployment
            for deployment in self._pools.deployments
            if (deployment.upstream, deployment.model) in asked and self._allows(request.tenant, deployment)
        ]
        usable = self._pools.ready(own) or (own if request.last_resort else ())
        if self.draining or not usable:
            raise Refusal(503, "model_unavailable", "This proxy cannot serve the model now.")
        return usable

    async def _wait(self, request: LeaseRequest) -> Gate | None:
        with self._pools.join(request.tenant, partial(self._usable, request), for_peer=True) as waiter:
            await asyncio.wait([waiter.turn], timeout=request.wait_s)
            return waiter.take()

    def _release(self, lease_id: str) -> None:
        if lease := self.claim(lease_id):
            self._pools.leave(lease.gate)
