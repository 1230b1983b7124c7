"""Every type of control event."""

from functools import cache

from fleetmeter_core.events import admission, capacity, finance, prices  # noqa: F401
from fleetmeter_core.events.control import ControlEvent


@cache
def control_types() -> dict[str, type[ControlEvent]]:
    """Each control event, by its `type` on the wire."""
    return {str(kind.__struct_config__.tag): kind for kind in ControlEvent.__subclasses__()}
