"""What a tenant may use: where its prompts may go, which models, and how much at a time."""

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import msgspec
from msgspec import UNSET, UnsetType

from fleetmeter_control.operation import FINANCE, operation
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.events.admission import Allowance, Budget, DataRule, Key, Models
from fleetmeter_core.events.chargeback import CostCenter, Markup
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.events.limits import TenantLimits, Weight
from fleetmeter_core.history import Subject, latest, record_at, timelines
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.near_misses import near_misses
from fleetmeter_warehouse.reports.planner import totals
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection

Providers = Annotated[tuple[Name, ...], doc("The remote providers that may see its prompts. Local models always may")]
TenantModels = Annotated[Models, doc("The models that it may use. In a name, * stands for any text")]
Rpm = Annotated[Allowance, doc("Requests a minute")]
Tpm = Annotated[Allowance, doc("Tokens a minute, in and out")]
Concurrency = Annotated[Allowance, doc("Calls at once, running or waiting")]
QueueWeight = Annotated[Weight, doc("Its turns in a queue, for each turn of a tenant with no weight")]


class TenantAllowances(msgspec.Struct, kw_only=True):
    """Null is no limit."""

    tenant: str
    providers: Providers | None
    models: TenantModels | None
    rpm: Rpm | None
    tpm: Tpm | None
    concurrency: Concurrency | None
    weight: QueueWeight | None


class TenantRules(TenantAllowances, kw_only=True):
    changed: bool = False
    notes: list[str] = []


class TenantRow(TenantAllowances, kw_only=True):
    cost_center: str | None
    markup_percent: Decimal | None


class TenantList(msgspec.Struct):
    data: list[TenantRow]


@operation("GET /v1/tenants")
def list_tenants(reader: Reader) -> TenantList:
    """Each tenant's settings as they hold now.

    It has every tenant that a call, a key, a budget or a setting names.
    """
    snapshot, now = reader.snapshot, datetime.now(UTC)
    rules, limits = _all_standing(snapshot)
    centers, markups = timelines(snapshot.controls(CostCenter)), timelines(snapshot.controls(Markup))
    names = {tenant for (tenant,) in (*rules, *limits, *centers, *markups)}
    names.update(key.tenant for key in snapshot.controls(Key) if key.tenant)
    names.update(budget.tenant for budget in snapshot.controls(Budget))
    names.update(totals(reader, Selection(), ["tenant"], None, ["calls"])["tenant"].to_pylist())
    reader.check_size(len(names))

    def row(tenant: str) -> TenantRow:
        rule, limit = _standing(tenant, rules, limits)
        center, markup = record_at(centers.get((tenant,), []), now), record_at(markups.get((tenant,), []), now)
        return TenantRow(
            **rule.decision | limit.decision,
            cost_center=center.cost_center if center else None,
            markup_percent=markup.percent if markup else None,
        )

    return TenantList([row(tenant) for tenant in sorted(names)])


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
    rule, limits = _standing(tenant, *_all_standing(writer.snapshot))
    asked = {"models": models, "rpm": rpm, "tpm": tpm, "concurrency": concurrency, "weight": weight}
    changes = [*_changed(rule, {"providers": providers}), *_changed(limits, asked)]
    if changes:
        changes = writer.store_changes(changes).controls
    notes = list(near_misses(writer.ledger, "tenant", [tenant]))
    return _rules(writer.snapshot, tenant, changed=bool(changes), notes=notes)


def _all_standing(snapshot: Snapshot) -> tuple[dict[Subject, DataRule], dict[Subject, TenantLimits]]:
    return latest(snapshot.controls(DataRule)), latest(snapshot.controls(TenantLimits))


def _standing(
    tenant: str, rules: Mapping[Subject, DataRule], limits: Mapping[Subject, TenantLimits]
) -> tuple[DataRule, TenantLimits]:
    return (
        rules.get((tenant,)) or DataRule(tenant=tenant, providers=None),
        limits.get((tenant,)) or TenantLimits(tenant=tenant),
    )


def _changed(standing: ControlEvent, asked: Mapping[str, object]) -> list[ControlEvent]:
    decision = standing.decision | {name: value for name, value in asked.items() if value is not UNSET}
    return [] if decision == standing.decision else [checked(type(standing), **decision)]


def _rules(snapshot: Snapshot, tenant: str, *, changed: bool = False, notes: list[str]) -> TenantRules:
    rule, limits = _standing(tenant, *_all_standing(snapshot))
    return TenantRules(**rule.decision | limits.decision, changed=changed, notes=notes)
