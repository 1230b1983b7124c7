"""What all events are made of. A field's type states its limits, and its description becomes its column's comment."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec
from msgspec import Meta

NAME_LENGTH_MAX = 512
TOKENS_MAX = 10**12
DURATION_MAX = timedelta(days=31)
EARLIEST_TIME = datetime(2015, 1, 1, tzinfo=UTC)
# An event may be this far ahead of the worker's clock, which allows for a node with the wrong time zone.
CLOCK_LEAD_MAX = timedelta(days=2)
# The bound for events that must not be lost to a wrong clock. It allows for one that shows next year.
WRONG_CLOCK_LEAD_MAX = timedelta(days=370)

Name = Annotated[str, Meta(min_length=1, max_length=NAME_LENGTH_MAX)]
Time = Annotated[datetime, Meta(tz=True)]
Tokens = Annotated[int, Meta(ge=0, le=TOKENS_MAX)]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]
Status = Annotated[int, Meta(ge=100, le=999)]
Milliseconds = Annotated[float, Meta(ge=0, le=DURATION_MAX.total_seconds() * 1000)]
GPUS_MAX = 100_000
Gpus = Annotated[float, Meta(gt=0, le=GPUS_MAX)]
Rate = Annotated[float, Meta(ge=0, le=1e9)]


def doc(description: str) -> Meta:
    return Meta(description=description)


class Event(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    """One line of NDJSON. Null means not measured, never zero."""


def type_name(event: type[Event]) -> str:
    """What the event has as its `type` in JSON."""
    return str(event.__struct_config__.tag)


encode_lines = msgspec.json.Encoder().encode_lines
