from typing import Annotated

from msgspec import Meta

from fleetmeter_core.events.admission import Allowance, Models
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Name

Weight = Annotated[float, Meta(ge=0.001, le=1000)]


class TenantLimits(ControlEvent, tag="tenant_limits", kw_only=True):
    """What a tenant may use, over all its keys and all proxies. Null is no limit. It replaces the last one whole."""

    subject_fields = ("tenant",)

    tenant: Name
    # In a name, `*` stands for any text.
    models: Models | None = None
    # Requests and tokens a minute, and calls at once.
    rpm: Allowance | None = None
    tpm: Allowance | None = None
    concurrency: Allowance | None = None
    # Its turns in a queue, against those of a tenant with none.
    weight: Weight | None = None
