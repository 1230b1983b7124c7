from typing import Annotated

from msgspec import Meta

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import NAME_LENGTH_MAX, Name


class Erasure(ControlEvent, tag="erasure", kw_only=True):
    """Takes a user's name out of the books, now and whenever it arrives again. It holds only a hash of the name."""

    subject_fields = ("id",)
    unaudited_fields = ("salt", "digest", "length")

    salt: Name
    digest: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    # In characters. With it the name can be found in a sentence.
    length: Annotated[int, Meta(ge=1, le=NAME_LENGTH_MAX)]
