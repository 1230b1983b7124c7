"""What a team's own admin key may do: make, rotate and revoke that team's keys, none of them wider than itself."""

from collections.abc import Mapping
from typing import Any

from fleetmeter_core.errors import Forbidden
from fleetmeter_core.events.admission import Key
from fleetmeter_core.policy import Limits

_CEILINGS = ("rpm", "tpm", "concurrency", "expires_at")


def may_manage(admin: Key, key: Key) -> bool:
    """Another admin key of the team is not among them, since it may be the wider one."""
    return key.tenant == admin.tenant and (key.role == "tenant" or admin.id in (key.id, key.replaces))


def delegated(admin: Key, asked: Mapping[str, Any]) -> dict[str, Any]:
    """A new key's fields, with the admin key's own for those that are left out. Raises Forbidden for a wider one."""
    fields = dict(asked)
    for name in ("tenant", "user", "models", *_CEILINGS):
        if fields[name] is None:
            fields[name] = getattr(admin, name)
    fields["tags"] = (admin.tags or {}) | (fields["tags"] or {}) or None

    if fields["role"] != "tenant" and fields.get("replaces") != admin.id:
        raise Forbidden("role: a tenant-admin key may only make keys with the role tenant.")
    for name in ("tenant", "user"):
        if getattr(admin, name) not in (None, fields[name]):
            raise Forbidden(f"{name}: this key may only make keys of {name} {getattr(admin, name)}.")
    for tag, value in (admin.tags or {}).items():
        if fields["tags"][tag] != value:
            raise Forbidden(f"tags: this key may only make keys with {tag}={value}.")
    for name in _CEILINGS:
        if (ceiling := getattr(admin, name)) is not None and fields[name] > ceiling:
            raise Forbidden(f"{name.removesuffix('_at')}: this key may not give more than its own {ceiling}.")
    # A `*` that is asked for is plain text here, so only a `*` of the admin key's own covers it.
    for name in fields["models"] or ():
        if not Limits(admin.models).lists([name]):
            raise Forbidden(f"models: this key may not give {name}, only {', '.join(admin.models or ['none'])}.")
    return fields
