import re
from typing import Annotated

from msgspec import Meta

from fleetmeter_core.events.fields import Name
from fleetmeter_core.settings.section import Section
from fleetmeter_core.tags import check_tags

# Where senders put prompts and replies, or errors that quote them.
_CONTENT = re.compile(
    r"(messages|response|error_str|error_information|exception|error\.message|(input|output)\.value"
    r"|gen_ai\.(prompt|completion|content|system_instructions|(input|output)\.messages|tool\.call)"
    r"|llm\.(prompts|(input|output)_messages)|traceloop\.entity\.(input|output))(\.|\Z)"
)

# Attributes of a span or of its resource, or fields of LiteLLM's log. The first that has a value is taken.
Attributes = Annotated[tuple[Name, ...], Meta(max_length=16)]


class IngestSettings(Section, kw_only=True, frozen=True):
    """Where gateways and SDKs say whose a call is and where it ran. These are asked before each sender's defaults."""

    tenant: Attributes = ()
    user: Attributes = ()
    job: Attributes = ()
    node: Attributes = ()
    # Each tag's name, and its attribute.
    tags: dict[str, Name] = {}  # noqa: RUF012
    # Our own model servers, as HOST or HOST:PORT, and the node of each.
    hosts: dict[Name, Name] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        check_tags(self.tags)
        if content := next(filter(_CONTENT.match, self.attributes), None):
            raise ValueError(f"{content} may hold a prompt or a reply, which Fleetmeter never stores")

    @property
    def attributes(self) -> tuple[str, ...]:
        return (*self.tenant, *self.user, *self.job, *self.node, *self.tags.values())
