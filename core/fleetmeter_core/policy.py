"""The keys, budgets, limits, data rules and model records in force: all that a proxy needs to judge a caller."""

import hashlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Protocol

import msgspec

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.admission import Budget, DataRule, Key, KeyRevocation, Period, Role
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.limits import TenantLimits
from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.reassignments import Reassignment, ReassignmentUndone
from fleetmeter_core.history import latest
from fleetmeter_core.key_lines import key_lines, lines_of
from fleetmeter_core.keys import Headers, digest_of, presented_secrets
from fleetmeter_core.price_book import to_picos
from fleetmeter_core.reassignments import sources_of, standing
from fleetmeter_core.refusal import Refusal

_FIRST_RELEASE_ROLES = ("tenant", "node", "read-only", "admin")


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


class LimitedHolder(Holder, frozen=True, omit_defaults=True):
    expires_at: datetime | None = None


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of a tenant or a key. None is no limit."""

    models: tuple[str, ...] | None = None
    rpm: int | None = None
    tpm: int | None = None
    concurrency: int | None = None

    @property
    def limits_rate(self) -> bool:
        return bool(self.rpm or self.tpm or self.concurrency)

    def lists(self, names: Iterable[str]) -> bool:
        """Whether a model that goes by these names may be used."""
        if self.models is None:
            return True
        # Only `*` is special, since a model's name may have brackets.
        patterns = [pattern.replace("[", "[[]").replace("?", "[?]") for pattern in self.models]
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


class SpendLimit(msgspec.Struct, frozen=True):
    """A budget that is in force."""

    tenant: str
    job: str | None
    per: Period
    limit: Decimal
    user: str | None = None
    key_id: str | None = None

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
    # The keys that have an expiry, a limit or a newer role. A proxy of an earlier release would not enforce those,
    # and it refuses these keys, since it does not read this field.
    limited_holders_by_digest: dict[str, LimitedHolder] = {}
    limits_by_tenant: dict[str, Limits] = {}
    limits_by_key: dict[str, Limits] = {}
    key_lines: dict[str, tuple[str, ...]] = {}
    weights_by_tenant: dict[str, float] = {}
    budgets_by_tenant: dict[str, list[SpendLimit]] = {}
    reassignments: list[Reassignment] = []
    providers_by_tenant: dict[str, tuple[str, ...]] = {}
    descriptions_by_provider: dict[str, dict[str, Description]] = {}

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:16]

    @property
    def budgets(self) -> list[SpendLimit]:
        return [budget for budgets in self.budgets_by_tenant.values() for budget in budgets]

    @cached_property
    def budgeted_tenants(self) -> frozenset[str]:
        """Those whose calls may count toward a budget: their own, or that of a tenant that they are reassigned to."""
        now = fleet_clock.now()
        return frozenset().union(*(sources_of(self.reassignments, tenant, now) for tenant in self.budgets_by_tenant))

    @cached_property
    def digests(self) -> frozenset[str]:
        return frozenset((*self.holders_by_digest, *self.limited_holders_by_digest))

    @cached_property
    def rate_limited_tenants(self) -> frozenset[str]:
        """Those that have a limit on requests, tokens or calls at once, or a key with one."""
        return frozenset(tenant for tenant, limits in self._all_limits() if limits.limits_rate)

    @cached_property
    def restricted_tenants(self) -> frozenset[str]:
        """Those that may not use every model, or have a key that may not."""
        listed = (tenant for tenant, limits in self._all_limits() if limits.models is not None)
        return frozenset((*self.providers_by_tenant, *listed))

    def _all_limits(self) -> list[tuple[str, Limits]]:
        holders = self.limited_holders_by_digest.values()
        of_keys = ((holder.tenant, self.limits_by_key.get(holder.key_id or "")) for holder in holders)
        return [*self.limits_by_tenant.items(), *((tenant, limits) for tenant, limits in of_keys if tenant and limits)]

    def holder(self, headers: Headers) -> Holder:
        secrets, expired_at = presented_secrets(headers), None
        for secret in secrets:
            digest = digest_of(secret)
            if holder := self.holders_by_digest.get(digest):
                return holder
            if limited := self.limited_holders_by_digest.get(digest):
                if limited.expires_at is None or fleet_clock.now() < limited.expires_at:
                    return limited
                expired_at = limited.expires_at.astimezone(UTC)
        if expired_at:
            raise Refusal(401, "expired_api_key", f"This key expired on {expired_at:%Y-%m-%d at %H:%M} UTC.")
        if secrets:
            raise Refusal(401, "invalid_api_key", "This is not a Fleetmeter key, or it has been revoked.")
        raise Refusal(401, "missing_api_key", "A Fleetmeter key is needed. Send it as `Authorization: Bearer KEY`.")

    def budgets_for(
        self, tenant: str, job: str | None, user: str | None = None, key_id: str | None = None
    ) -> list[SpendLimit]:
        keys = (None, *lines_of(self.key_lines, key_id))
        return [
            budget
            for budget in self.budgets_by_tenant.get(tenant, ())
            if budget.job in (None, job) and budget.user in (None, user) and budget.key_id in keys
        ]

    def limits_for(self, tenant: str, key_id: str | None) -> list[tuple[str, Limits]]:
        """The tenant's limits, the key's makers' and the key's own, each with the name that it is counted under."""
        found = [(f"Tenant {tenant}", self.limits_by_tenant.get(tenant))]
        if key_id:
            *makers, own = lines_of(self.key_lines, key_id)
            found += [(f"Key {maker}", self.limits_by_key.get(maker)) for maker in makers]
            found.append((f"Key {own}", self.limits_by_key.get(key_id)))
        return [(name, limits) for name, limits in found if limits]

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
    holders, limited_holders = _holders(keys, source.controls(KeyRevocation))
    tenants = latest(source.controls(TenantLimits)).values()
    lines = key_lines(keys)
    # A maker's limits go on holding for its keys once it is revoked.
    makers = {maker for each in lines.values() for maker in each[:-1]}
    limited = (key for key in keys if key.digest in limited_holders or key.id in makers)
    budgets: dict[str, list[SpendLimit]] = {}
    for budget in latest(source.controls(Budget)).values():
        if budget.limit is not None:
            budgets.setdefault(budget.tenant, []).append(
                SpendLimit(budget.tenant, budget.job, budget.per, budget.limit, budget.user, budget.key_id)
            )
    rules = {rule.tenant: rule.providers for rule in latest(source.controls(DataRule)).values()}
    return Policy(
        keyed=bool(keys),
        holders_by_digest=holders,
        limited_holders_by_digest=limited_holders,
        limits_by_tenant={event.tenant: limits for event in tenants if (limits := _limits_of(event))},
        limits_by_key={key.id: limits for key in limited if (limits := _limits_of(key))},
        key_lines=lines,
        weights_by_tenant={event.tenant: event.weight for event in tenants if event.weight},
        budgets_by_tenant=budgets,
        reassignments=standing(source.controls(Reassignment), source.controls(ReassignmentUndone)),
        providers_by_tenant={tenant: providers for tenant, providers in rules.items() if providers is not None},
        descriptions_by_provider=_descriptions(source.controls(Price)),
    )


def _limits_of(event: Key | TenantLimits) -> Limits | None:
    limits = Limits(event.models, event.rpm, event.tpm, event.concurrency)
    return None if limits == Limits() else limits


def _holders(
    keys: Sequence[Key], revocations: Sequence[KeyRevocation]
) -> tuple[dict[str, Holder], dict[str, LimitedHolder]]:
    revoked = {revocation.key_id for revocation in revocations if revocation.effective_at is None}
    expiries = {key.id: key.expires_at for key in keys if key.expires_at}
    for revocation in revocations:
        if end := revocation.effective_at:
            expiries[revocation.key_id] = min(end, expiries.get(revocation.key_id, end))
    plain, limited = {}, {}
    for key in keys:
        if key.id in revoked:
            continue
        who = key.role, key.tenant, key.id, key.user, key.tags
        if key.id in expiries or _limits_of(key) or key.role not in _FIRST_RELEASE_ROLES:
            limited[key.digest] = LimitedHolder(*who, expiries.get(key.id))
        else:
            plain[key.digest] = Holder(*who)
    return plain, limited


def _descriptions(prices: Sequence[Price]) -> dict[str, dict[str, Description]]:
    now = datetime.now(UTC)
    found: dict[str, dict[str, Description]] = {}
    # The record for all nodes, and then the newest, has the last word.
    for price in sorted(prices, key=lambda price: (price.node is None, price.valid_from)):
        if price.tenant is None and price.valid_from <= now and (price.capabilities or price.context_window):
            found.setdefault(price.provider, {})[price.model] = Description(price.capabilities, price.context_window)
    return found
