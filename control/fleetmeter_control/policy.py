"""The policy that a snapshot of the ledger holds."""

from weakref import WeakKeyDictionary

from fleetmeter_core.events.admission import KeyRevocation
from fleetmeter_core.policy import Policy, policy_of
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.ledger.controls import Controls

_policies: WeakKeyDictionary[Controls, tuple[list[KeyRevocation], Policy]] = WeakKeyDictionary()


def policy_in(snapshot: Snapshot) -> Policy:
    """Every request to the API asks, and the answer changes only with the control events."""
    controls, unstored = snapshot.all_controls, snapshot.unstored_revocations
    known = _policies.get(controls)
    if known is None or known[0] != unstored:
        known = _policies[controls] = unstored, policy_of(snapshot)
    return known[1]
