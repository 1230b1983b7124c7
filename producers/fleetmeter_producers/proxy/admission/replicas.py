"""Which of the replicas that have a free slot gets a call."""

from collections.abc import Sequence

from fleetmeter_core.deployments import ServerId
from fleetmeter_producers.proxy.admission.queue import Gate

# A replica that has the call's prompt cached may run this many calls more than another. Without a bound, one prompt
# that all calls share would fill a server's 256 slots while its replicas stood idle.
WARM_LEAD_MAX = 16


def choose(gates: Sequence[Gate], warm: Sequence[ServerId]) -> Gate | None:
    """`gates` are in the order of the settings. Another provider is no replica, and gets only what overflows."""
    free = [gate for gate in gates if gate.is_open()]
    if not free:
        return None
    first = free[0].deployment
    replicas = [
        gate
        for gate in free
        if (gate.deployment.provider, gate.deployment.is_local) == (first.provider, first.is_local)
    ]
    idlest = min(replicas, key=_load)
    cached = [
        gate
        for gate in replicas
        if gate.deployment.server in warm and gate.server.used < idlest.server.used + WARM_LEAD_MAX
    ]
    return min(cached, key=_load, default=idlest)


def _load(gate: Gate) -> tuple[float, int]:
    """The part of its slots that is in use. Replicas that are equal in that take turns."""
    return gate.server.used / gate.slots, gate.server.last_turn
