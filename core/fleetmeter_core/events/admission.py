from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta

from fleetmeter_core.events.control import ControlEvent, check_amount
from fleetmeter_core.events.fields import Name
from fleetmeter_core.tags import Tags

Period = Literal["total", "day", "month"]
Role = Literal["tenant", "node", "read-only", "admin"]


class Budget(ControlEvent, tag="budget", kw_only=True):
    """A limit on what a tenant, or one of its jobs, may spend. Each period has its own. No limit lifts the budget."""

    subject_fields = ("tenant", "job", "per")

    tenant: Name
    job: Name | None = None
    per: Period = "total"
    # No default, so that a misspelt field cannot lift a budget.
    limit: Decimal | None

    def __post_init__(self) -> None:
        check_amount("limit", self.limit)


class DataRule(ControlEvent, tag="data_rule", kw_only=True):
    """The remote providers that may see a tenant's prompts: none if empty, any if null. Local models always may."""

    subject_fields = ("tenant",)

    tenant: Name
    providers: tuple[Name, ...] | None


class Key(ControlEvent, tag="key", kw_only=True):
    """A key, known by the SHA-256 of its secret. The event's id is the key's."""

    subject_fields = ("id",)
    unaudited_fields = ("digest",)

    role: Role
    tenant: Name | None = None
    name: Name | None = None
    digest: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    # Each call that is made with the key gets these, whatever its client says.
    user: Name | None = None
    tags: Tags | None = None

    def __post_init__(self) -> None:
        if (self.role == "tenant") != (self.tenant is not None):
            raise ValueError("a tenant's key names its tenant, and no other key does")
        if self.tenant is None and (self.user or self.tags):
            raise ValueError("only a tenant's key makes calls, so no other can have a user or tags")


class KeyRevocation(ControlEvent, tag="key_revocation", kw_only=True):
    subject_fields = ("key_id",)

    key_id: Name
