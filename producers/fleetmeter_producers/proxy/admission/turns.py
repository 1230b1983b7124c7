"""What an admitted call gets: a ticket for a server here, or a slot on a peer."""

from collections.abc import Callable
from time import monotonic

from fleetmeter_core.coordination import Reservation
from fleetmeter_core.events.traffic import Call, Throttle
from fleetmeter_core.keys import Headers
from fleetmeter_producers.proxy.admission.peers import (
    CALL_ID_HEADER,
    LEASE_HEADER,
    OTHER_SERVER_HEADER,
    LeasedSlot,
    Peers,
)
from fleetmeter_producers.proxy.admission.pools import Pools, Slot
from fleetmeter_producers.proxy.admission.queue import Gate
from fleetmeter_producers.proxy.admission.reservations import Reservations
from fleetmeter_producers.wire.request import ModelRequest


class Ticket(Slot):
    """Permission to send a call to `deployment`. It must be finished, whatever becomes of the call."""

    __slots__ = ("_on_recorded", "_open", "_reservation", "_reservations", "deployment", "queued_s", "waits_in_server")

    def __init__(
        self,
        pools: Pools,
        gate: Gate,
        reservations: Reservations,
        reservation: Reservation | None,
        arrived: float,
        on_recorded: Callable[[Call], None] | None,
    ) -> None:
        super().__init__(pools, gate)
        self._reservations, self._reservation = reservations, reservation
        self._open, self._on_recorded = True, on_recorded
        self.deployment = gate.deployment
        self.queued_s = self.since - arrived
        # The settings' `slots` may let in more calls than the server says that it runs.
        self.waits_in_server = gate.server.used > (self.deployment.server_slots or gate.server.used)

    def is_too_large(self, request: ModelRequest, headers: Headers, body: bytes) -> bool:
        """Whether the request earned this 429 by its own size."""
        if self.deployment.credential is None:
            return False
        sizes = self._pools.credential(self.deployment.credential).prompt_sizes
        return sizes.is_too_large(request.guess_input_tokens() or 0, headers, body, monotonic())

    @property
    def fleet_cap(self) -> int | None:
        """The cap that the call was let in under, if other proxies share it."""
        label = self.deployment.credential
        return None if label is None else self._pools.credential(label).fleet_cap_at(self.since)

    def finish(self, call: Call | None = None, throttle: Throttle | None = None) -> None:
        """Give the slot back, and count the events that were spooled for the call. Only the first finish counts."""
        if not self._open:
            return
        self._open = False
        if call is not None and self.deployment.credential is not None:
            self._pools.credential(self.deployment.credential).observe(call, throttle)
        if call is not None and self._on_recorded is not None:
            self._on_recorded(call)
        if self._reservation is not None:
            self._reservations.settle(self._reservation.id, call)
        self.release()


class Forward:
    """A slot on a peer. The peer records the call and settles its reservation."""

    def __init__(
        self, peers: Peers, leased: LeasedSlot, reservations: Reservations, reservation: Reservation | None
    ) -> None:
        self._peers, self._leased = peers, leased
        self._reservations, self._reservation = reservations, reservation
        self.deployment = leased.deployment
        self.origin = peers.origin(leased.peer)

    def headers(self, call_id: str, *, has_other_server: bool) -> dict[bytes, bytes]:
        headers = {LEASE_HEADER: self._leased.id.encode(), CALL_ID_HEADER: call_id.encode()}
        return headers | {OTHER_SERVER_HEADER: b"1"} if has_other_server else headers

    def is_lost(self) -> bool:
        """Whether the coordinator has stopped hearing from the peer."""
        return not self._peers.is_listed(self._leased.peer)

    def avoid_peer(self) -> None:
        self._peers.avoided.add(self._leased.peer.id)

    def finish(self, *, sent: bool = False) -> None:
        if not sent:
            self._reservations.release(self._reservation)
        elif self._reservation is not None:
            # Not settled from here: that could free the money before the peer has reported the cost.
            self._reservations.hand_over(self._reservation, self._leased.peer.id)
        # In case the call never got there.
        self._peers.release(self._leased.peer, self._leased.id)
