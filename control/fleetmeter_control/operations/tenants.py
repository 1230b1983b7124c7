"""What a tenant may use: where its prompts may go, which models, and how much at a time."""

from typing import Annotated

import msgspec
from msgspec import UNSET, UnsetType

from fleetmeter_control.operation import FINANCE, operation
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.events.admission import Allowance, DataRule, Models
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.events.limits import TenantLimits, Weight
from fleetmeter_core.history import latest
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.reader import Reader

Providers = Annotated[tuple[Name, ...], doc("The remote providers that may see its prompts. Local models always may")]
TenantModels = Annotated[Models, doc("The models that it may use. In a name, * stands for any text")]
Rpm = Annotated[Allowance, doc("Requests a minute")]
Tpm = Annotated[Allowance, doc("Tokens a minute, in and out")]
Concurrency = Annotated[Allowance, doc("Calls at once, running or waiting")]
QueueWeight = Annotated[Weight, doc("Its turns in a queue, for each turn of a tenant with no weight")]


class TenantRules(msgspec.Struct, kw_only=True):
    """Null is no limit."""

    tenant: str
    providers: Providers | None
    models: TenantModels | None
    rpm: Rpm | None
    tpm: Tpm | None
    concurrency: Concurrency | None
    weight: QueueWeight | None
    changed: bool = False
    notes: list[str] = []


@operation("GET /v1/tenants/{tenant:path}", roles=FINANCE)
def get_tenant(reader: Reader, *, tenant: Name) -> TenantRules:
    """What a tenant may use."""
    return _rules(reader.snapshot, tenant, notes=list(near_misses(reader.database.ledger, "tenant", [tenant])))


@operation("PATCH /v1/tenants/{tenant:path}")
def set_tenant(
    writer: LedgerWriter,
    *,
    tenant: Name,
    providers: Providers | UnsetType | None = UNSET,
    models: TenantModels | UnsetType | None = UNSET,
    rpm: Rpm | UnsetType | None = UNSET,
    tpm: Tpm | UnsetType | None = UNSET,
    concurrency: Concurrency | UnsetType | None = UNSET,
    weight: QueueWeight | UnsetType | None = UNSET,
) -> TenantRules:
    """Set a tenant's providers, models, limits or weight.

    What is left out stays as it is, and null takes a limit away. They hold over all of its keys and all proxies.
    """
    rule, limits = _standing(writer.snapshot, tenant)
    asked = {"models": models, "rpm": rpm, "tpm": tpm, "concurrency": concurrency, "weight": weight}
    changes = [*_changed(rule, {"providers": providers}), *_changed(limits, asked)]
    if changes:
        writer.store_changes(changes)
    notes = list(near_misses(writer.ledger, "tenant", [tenant]))
    return _rules(writer.snapshot, tenant, changed=bool(changes), notes=notes)


def _standing(snapshot: Snapshot, tenant: str) -> tuple[DataRule, TenantLimits]:
    return (
        latest(snapshot.controls(DataRule)).get((tenant,)) or DataRule(tenant=tenant, providers=None),
        latest(snapshot.controls(TenantLimits)).get((tenant,)) or TenantLimits(tenant=tenant),
    )


def _changed(standing: ControlEvent, asked: dict[str, object]) -> list[ControlEvent]:
    decision = standing.decision | {name: value for name, value in asked.items() if value is not UNSET}
    return [] if decision == standing.decision else [checked(type(standing), **decision)]


def _rules(snapshot: Snapshot, tenant: str, *, changed: bool = False, notes: list[str]) -> TenantRules:
    rule, limits = _standing(snapshot, tenant)
    return TenantRules(**rule.decision | limits.decision, changed=changed, notes=notes)
