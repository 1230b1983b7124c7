"""What `fleetmeter probe` measured."""

import msgspec

from fleetmeter_control.operation import operation
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_core.events.capacity import Profile


class ProfileStored(msgspec.Struct):
    changed: bool


@operation("POST /v1/profiles")
def store_profile(writer: LedgerWriter, *, profile: Profile) -> ProfileStored:
    """Store a model server's measured speeds, for sizing."""
    return ProfileStored(writer.store_if_different(Profile(**profile.decision)))
