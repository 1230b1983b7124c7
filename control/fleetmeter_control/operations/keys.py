"""Creating and revoking keys."""

from collections.abc import Mapping
from typing import NamedTuple

from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.admission import Key, KeyRevocation, Role
from fleetmeter_core.keys import digest_of, mint_secret


class NewKey(NamedTuple):
    key: Key
    # It is stored nowhere.
    secret: str
    is_first: bool


def create_key(
    writer: LedgerWriter,
    role: Role,
    *,
    tenant: str | None = None,
    name: str | None = None,
    user: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> NewKey:
    key_id, secret = mint_secret()
    labels = {"tenant": tenant, "name": name, "user": user, "tags": tags or None}
    key = checked(Key, id=key_id, role=role, digest=digest_of(secret.encode()), **labels)
    is_first = not writer.snapshot.controls(Key)
    writer.store_changes([key])
    return NewKey(key, secret, is_first)


def revoke_key(writer: LedgerWriter, id_or_secret: str) -> tuple[Key, bool]:
    """The key, and whether it was still valid."""
    digest = digest_of(id_or_secret.encode(errors="replace"))
    keys = writer.snapshot.controls(Key)
    named = [key for key in keys if key.id == id_or_secret or key.digest == digest]
    if not named:
        # What was typed may be a secret, so it is not repeated.
        raise FleetmeterError("There is no such key. `fleetmeter key list` shows their ids.")
    # Events that were sent by hand may give one secret several ids, and it would go on working under the others.
    digests = {key.digest for key in named}
    revoked = [writer.store_if_different(KeyRevocation(key_id=key.id)) for key in keys if key.digest in digests]
    return named[0], any(revoked)
