from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta

from fleetmeter_core.events.control import ControlEvent, check_amount
from fleetmeter_core.events.fields import Name, Time
from fleetmeter_core.tags import Tags

Period = Literal["total", "day", "month"]
Role = Literal["tenant", "node", "read-only", "admin", "finance", "tenant-admin"]
# Those whose keys belong to one tenant.
TENANT_ROLES: tuple[Role, ...] = ("tenant", "tenant-admin")
Allowance = Annotated[int, Meta(ge=1, le=10**12)]
Models = Annotated[tuple[Name, ...], Meta(max_length=1_000)]


class Budget(ControlEvent, tag="budget", kw_only=True):
    """What a tenant, or one of its jobs, users or keys, may spend. Each period has its own. No limit lifts it."""

    subject_fields = ("tenant", "job", "user", "key_id", "per")

    tenant: Name
    job: Name | None = None
    user: Name | None = None
    key_id: Name | None = None
    per: Period = "total"
    # No default, so that a misspelt field cannot lift a budget.
    limit: Decimal | None

    def __post_init__(self) -> None:
        check_amount("limit", self.limit)
        if sum(map(bool, (self.job, self.user, self.key_id))) > 1:
            raise ValueError("job, user and key_id exclude each other: a budget is for one of them")


class DataRule(ControlEvent, tag="data_rule", kw_only=True):
    """The remote providers that may see a tenant's prompts: none if empty, any if null. Local models always may."""

    subject_fields = ("tenant",)

    tenant: Name
    providers: tuple[Name, ...] | None


class Key(ControlEvent, tag="key", kw_only=True):
    """A key, known by the SHA-256 of its secret. The event's id is the key's."""

    subject_fields = ("id",)
    unaudited_fields = ("digest", "salt")

    role: Role
    tenant: Name | None = None
    name: Name | None = None
    digest: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    # Each call that is made with the key gets these, whatever its client says.
    user: Name | None = None
    tags: Tags | None = None
    # Each of these holds beside the tenant's own. In a model's name, `*` stands for any text.
    models: Models | None = None
    rpm: Allowance | None = None
    tpm: Allowance | None = None
    concurrency: Allowance | None = None
    expires_at: Time | None = None
    # With the secret of the key that asked for this one, it gives this one's secret again to a repeated request.
    salt: Name | None = None
    # The id of the key that this one was rotated from.
    replaces: Name | None = None
    # The id of the tenant-admin key that made or rotated it, whose budgets and limits then hold for it too.
    made_by: Name | None = None

    def __post_init__(self) -> None:
        if (self.role in TENANT_ROLES) != (self.tenant is not None):
            raise ValueError("tenant must be named for the roles tenant and tenant-admin, and for no other")
        for name in () if self.tenant else ("user", "tags", "models", "rpm", "tpm", "concurrency"):
            if getattr(self, name) not in (None, {}):
                raise ValueError(f"{name} is about calls, which only a tenant's key makes")


class KeyRevocation(ControlEvent, tag="key_revocation", kw_only=True):
    """Of several for one key, the one that takes effect first holds."""

    subject_fields = ("key_id",)

    key_id: Name
    # The end of a rotation's overlap. Null is at once, whatever any clock says.
    effective_at: Time | None = None
