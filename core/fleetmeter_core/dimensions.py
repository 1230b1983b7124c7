"""What calls are grouped and filtered by.

Each dimension is declared here once, and all but the cost centre are fields of `Call`. The commands' options, the API's
parameters and schema, the proxy's headers and the reports' plans follow from this list.
"""

from dataclasses import dataclass
from typing import get_args

from fleetmeter_core.events.traffic import Outcome

# Besides the dimensions below, each tag is one: `tag.project` is the value of the tag `project`.
TAG_PREFIX = "tag."
TAGS_HEADER = b"x-fleetmeter-tags"


@dataclass(frozen=True)
class Dimension:
    name: str
    example: str
    # A call need not have one. If an event's value for it cannot be used, the call is stored and billed without it.
    optional: bool = True
    # The header in which a client names it to the proxy, in lower case.
    header: bytes | None = None
    # All the values that it can have, if they are fixed.
    choices: tuple[str, ...] = ()


DIMENSIONS = {
    dimension.name: dimension
    for dimension in (
        Dimension("tenant", "acme", optional=False),
        Dimension("job", "nightly-review", header=b"x-fleetmeter-job"),
        Dimension("user", "user-1042", header=b"x-fleetmeter-user"),
        Dimension("key_id", "fm_3fa09c41d2"),
        Dimension("node", "gpu-1", optional=False),
        Dimension("upstream", "llama"),
        Dimension("provider", "local", optional=False),
        Dimension("model", "qwen3-coder", optional=False),
        Dimension("outcome", "ok", optional=False, choices=get_args(Outcome)),
    )
}

# No call stores it. A report finds it from the call's tenant and end, so a new mapping rewrites nothing.
COST_CENTER = "cost_center"
# What reports group and filter by, besides tags.
REPORTED = DIMENSIONS | {COST_CENTER: Dimension(COST_CENTER, "research")}

# The fields of a call that only label it.
LABELS = (*(name for name, dimension in DIMENSIONS.items() if dimension.optional), "tags")
# For help texts.
DIMENSION_LIST = f"{', '.join(REPORTED)} or {TAG_PREFIX}NAME"


def tag_name(dimension: str) -> str | None:
    """The tag that a dimension such as `tag.project` stands for. None for any other dimension."""
    return dimension.removeprefix(TAG_PREFIX) if dimension.startswith(TAG_PREFIX) else None
