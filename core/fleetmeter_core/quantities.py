"""What a provider bills beyond a call's token totals, by the names that a call and a price have for it."""

import re
from typing import Annotated

from msgspec import Meta

from fleetmeter_core.events.fields import Tokens

QUANTITIES_MAX = 32
QUANTITY_NAME = r"[a-z][a-z0-9_]{0,63}"
# Before the name of a count, it means the tokens of the model that advised the call's own.
ADVISOR = "advisor_"

FurtherQuantities = Annotated[
    dict[Annotated[str, Meta(pattern=rf"^{QUANTITY_NAME}\Z")], Tokens], Meta(max_length=QUANTITIES_MAX)
]

_SNAPSHOT_DATE = re.compile(r"(?<=.)[-@]20\d\d(-?)(?:0[1-9]|1[0-2])\1[0-3]\d\Z")


def undated(model: str) -> str:
    """A model's usual name: `gpt-5` for `gpt-5-2025-08-07`, and `claude-opus-4` for `claude-opus-4-20250514`."""
    return _SNAPSHOT_DATE.sub("", model)
