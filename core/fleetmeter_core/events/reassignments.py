from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Name, Time


class Reassignment(ControlEvent, tag="reassignment", kw_only=True):
    """Moves the calls that match to another tenant, whenever they arrive. What is null matches any call."""

    subject_fields = ("id",)

    tenant: Name
    job: Name | None = None
    user: Name | None = None
    key_id: Name | None = None
    since: Time | None = None
    until: Time | None = None
    to: Name

    def __post_init__(self) -> None:
        if self.to == self.tenant:
            raise ValueError("to must be another tenant than the one that has the calls")
        if self.since and self.until and self.until <= self.since:
            raise ValueError("until must be after since")


class ReassignmentUndone(ControlEvent, tag="reassignment_undone", kw_only=True):
    """From now on the books are as if that reassignment had never been made."""

    subject_fields = ("reassignment_id",)

    reassignment_id: Name
