"""The keys, budgets, data rules and model records in force: all that a proxy needs to judge a caller by itself."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Protocol

import msgspec

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.admission import Budget, DataRule, Key, KeyRevocation, Period, Role
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.prices import Price
from fleetmeter_core.history import latest
from fleetmeter_core.keys import Headers, digest_of, presented_secrets
from fleetmeter_core.price_book import to_picos
from fleetmeter_core.refusal import Refusal


class ControlSource(Protocol):
    def controls[Control: ControlEvent](self, kind: type[Control], /) -> Sequence[Control]:
        """Every control event of this kind, in `set_at` order."""


class Holder(msgspec.Struct, frozen=True):
    """Who holds a key."""

    role: Role
    tenant: str | None = None
    key_id: str | None = None
    user: str | None = None
    tags: dict[str, str] | None = None


class SpendLimit(msgspec.Struct, frozen=True):
    """A budget that is in force."""

    tenant: str
    job: str | None
    per: Period
    limit: Decimal

    @property
    def limit_picos(self) -> int:
        return to_picos(self.limit)


class Description(msgspec.Struct, frozen=True):
    """What an admin has recorded about a model."""

    capabilities: tuple[str, ...] = ()
    context_window: int | None = None


class Policy(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    # It stays true when the last key is revoked: that must not open the doors.
    keyed: bool = False
    holders_by_digest: dict[str, Holder] = {}
    budgets_by_tenant: dict[str, list[SpendLimit]] = {}
    providers_by_tenant: dict[str, tuple[str, ...]] = {}
    descriptions_by_provider: dict[str, dict[str, Description]] = {}

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:16]

    @property
    def budgets(self) -> list[SpendLimit]:
        return [budget for budgets in self.budgets_by_tenant.values() for budget in budgets]

    def holder(self, headers: Headers) -> Holder:
        secrets = presented_secrets(headers)
        for secret in secrets:
            if holder := self.holders_by_digest.get(digest_of(secret)):
                return holder
        if secrets:
            raise Refusal(401, "invalid_api_key", "This is not a Fleetmeter key, or it has been revoked.")
        raise Refusal(401, "missing_api_key", "A Fleetmeter key is needed. Send it as `Authorization: Bearer KEY`.")

    def budgets_for(self, tenant: str, job: str | None) -> list[SpendLimit]:
        return [budget for budget in self.budgets_by_tenant.get(tenant, ()) if budget.job in (None, job)]

    def allows(self, tenant: str, deployment: Deployment) -> bool:
        providers = self.providers_by_tenant.get(tenant)
        return providers is None or deployment.is_local or deployment.provider in providers

    def describe(self, deployment: Deployment) -> Description:
        """An admin's record of a model goes before what its server says."""
        recorded = self.descriptions_by_provider.get(deployment.provider, {}).get(deployment.model, Description())
        return Description(
            recorded.capabilities or deployment.capabilities, recorded.context_window or deployment.context_window
        )

    def data_refusal(self, tenant: str, deployment: Deployment) -> Refusal:
        allowed = ", ".join(("local models", *self.providers_by_tenant[tenant]))
        message = (
            f"Tenant {tenant} may not send data to {deployment.provider}, which serves {deployment.model}. "
            f"Allowed: {allowed}."
        )
        return Refusal(403, "data_rule", message)


def policy_of(source: ControlSource) -> Policy:
    keys = source.controls(Key)
    revoked = {revocation.key_id for revocation in source.controls(KeyRevocation)}
    budgets: dict[str, list[SpendLimit]] = {}
    for budget in latest(source.controls(Budget)).values():
        if budget.limit is not None:
            budgets.setdefault(budget.tenant, []).append(
                SpendLimit(budget.tenant, budget.job, budget.per, budget.limit)
            )
    rules = {rule.tenant: rule.providers for rule in latest(source.controls(DataRule)).values()}
    return Policy(
        keyed=bool(keys),
        holders_by_digest={
            key.digest: Holder(key.role, key.tenant, key.id, key.user, key.tags)
            for key in keys
            if key.id not in revoked
        },
        budgets_by_tenant=budgets,
        providers_by_tenant={tenant: providers for tenant, providers in rules.items() if providers is not None},
        descriptions_by_provider=_descriptions(source.controls(Price)),
    )


def _descriptions(prices: Sequence[Price]) -> dict[str, dict[str, Description]]:
    now = datetime.now(UTC)
    found: dict[str, dict[str, Description]] = {}
    # The record for all nodes, and then the newest, has the last word.
    for price in sorted(prices, key=lambda price: (price.node is None, price.valid_from)):
        if price.tenant is None and price.valid_from <= now and (price.capabilities or price.context_window):
            found.setdefault(price.provider, {})[price.model] = Description(price.capabilities, price.context_window)
    return found
