from typing import Annotated, Literal

from msgspec import Meta

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Name

ReceiverId = Annotated[str, Meta(pattern=r"^rc_[0-9a-f]{10}\Z")]
ReceiverFormat = Literal["webhook", "slack"]


class Receiver(ControlEvent, tag="receiver", kw_only=True):
    """A place that alerts are sent to. Its URL and its secret are kept apart, since many can read an event."""

    subject_fields = ("receiver_id",)

    receiver_id: ReceiverId
    format: ReceiverFormat
    name: Name | None = None
    removed: bool = False
