"""Creating, rotating and revoking keys."""

import hmac
import itertools
import re
import secrets
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec

from fleetmeter_control.operation import operation
from fleetmeter_control.operations.store import LedgerWriter, checked
from fleetmeter_core.delegation import delegated, may_manage
from fleetmeter_core.errors import Conflict, NotFound
from fleetmeter_core.events.admission import Allowance, Key, KeyRevocation, Models, Role
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Name, doc
from fleetmeter_core.keys import digest_of, key_id_from, secret_from
from fleetmeter_core.tags import Tags
from fleetmeter_warehouse.reports.keys import KeyState, key_states
from fleetmeter_warehouse.reports.ranges import BadParameter, parse_time

# How long a repeated request gets the secret again. After that, not even the key that asked for it can.
SECRET_REPEATED_FOR = timedelta(hours=1)

_TEAM_ADMIN: tuple[Role, ...] = ("tenant-admin",)
_SPAN = re.compile(r"[\d.]+[smhdw]")

Ahead = Annotated[str, msgspec.Meta(description="A span from now, a date or a time", examples=["90d"])]


class NewKey(msgspec.Struct):
    id: str
    secret: Annotated[str | None, doc("It is stored nowhere. Null if the request is a repeat of one over an hour old")]
    created: Annotated[bool, doc("False if an earlier request made this key")]
    key: KeyState
    is_first: Annotated[bool, doc("From the first key on, every proxy and the API ask for one")]


class KeyRotated(NewKey):
    replaced: KeyState


class KeyRevoked(msgspec.Struct):
    key: KeyState
    changed: bool


@operation("POST /v1/keys", roles=_TEAM_ADMIN)
def create_key(
    writer: LedgerWriter,
    *,
    tenant: Annotated[Name, doc("For the roles tenant and tenant-admin")] | None = None,
    role: Role = "tenant",
    name: Annotated[Name, doc("A note to tell it from others")] | None = None,
    user: Annotated[Name, doc("Its calls are this user's, whatever their client says")] | None = None,
    tags: Tags | None = None,
    models: Annotated[Models, doc("The only models that it may call. `*` stands for any text")] | None = None,
    expires: Ahead | None = None,
    rpm: Annotated[Allowance, doc("Requests a minute")] | None = None,
    tpm: Annotated[Allowance, doc("Tokens a minute")] | None = None,
    concurrency: Annotated[Allowance, doc("Calls at once")] | None = None,
) -> NewKey:
    """Create a key.

    The same request again gives the same key for as long as that is valid. For a second key, give another `name` or
    another `Idempotency-Key`. What a tenant-admin key leaves out is taken from that key.
    """
    labels = {"role": role, "tenant": tenant, "name": name, "user": user, "tags": tags or None}
    limits = {"models": models, "rpm": rpm, "tpm": tpm, "concurrency": concurrency}
    return _store_key(writer, _requested_id(writer), {**labels, **limits, "expires_at": _expiry(writer, expires)})


@operation("POST /v1/keys/{id}/rotate", roles=_TEAM_ADMIN, creates_ledger=False)
def rotate_key(writer: LedgerWriter, *, id: Name, overlap: Ahead = "24h", expires: Ahead | None = None) -> KeyRotated:
    """Replace a key with one that has a new secret.

    The old one works until the overlap ends. The new one has its role and labels, and its expiry unless `expires`
    gives another. The two share their limits and budgets, with what has been used. A key is rotated once: the same
    request again gives the same new key.
    """
    old = _named(writer, id)[0]
    # Every process comes to the same id, so the ledger takes one successor.
    successor_id = key_id_from(hmac.new(old.digest.encode(), b"successor", "sha256").hexdigest())
    states = key_states(writer.snapshot)
    if successor_id not in states and states[old.id].state != "valid":
        raise Conflict(f"Key {old.id} is {states[old.id].state}, so it cannot be rotated. Create a new one.")
    if (end := _time_ahead(writer, "overlap", overlap)) <= datetime.now(UTC):
        end = None
    fields = {name: value for name, value in old.decision.items() if name not in ("digest", "salt")}
    fields |= {"replaces": old.id, "expires_at": _expiry(writer, expires) or old.expires_at}
    new = _store_key(writer, successor_id, fields, KeyRevocation(key_id=old.id, effective_at=end))
    if new.secret is None:
        raise Conflict(f"Key {old.id} was already rotated, to {new.id}. If its secret is lost, rotate that one.")
    return KeyRotated(**msgspec.structs.asdict(new), replaced=key_states(writer.snapshot)[old.id])


@operation("DELETE /v1/keys/{id:path}", roles=_TEAM_ADMIN, creates_ledger=False)
def revoke_key(writer: LedgerWriter, *, id: Name) -> KeyRevoked:
    """Revoke a key at once.

    Calls that it has begun run to their end.
    """
    keys = _named(writer, id)
    ended = {event.key_id for event in writer.snapshot.controls(KeyRevocation) if event.effective_at is None}
    if revocations := [KeyRevocation(key_id=key.id) for key in keys if key.id not in ended]:
        writer.store_changes(revocations)
    return KeyRevoked(key_states(writer.snapshot)[keys[0].id], bool(revocations))


def _named(writer: LedgerWriter, id_or_secret: str) -> list[Key]:
    """The key, and then any that an event sent by hand gave the same secret, which would go on working."""
    keys, asker = writer.snapshot.controls(Key), _team_admin(writer)
    digest = digest_of(id_or_secret.encode(errors="replace"))
    keys = [key for key in keys if asker is None or may_manage(asker, key)]
    named = [key for key in keys if key.id == id_or_secret or key.digest == digest]
    if not named:
        # What was typed may be a secret, so it is not repeated.
        raise NotFound("There is no such key. `fleetmeter key list` shows their ids.")
    return [named[0], *(key for key in keys if key.digest == named[0].digest and key is not named[0])]


def _requested_id(writer: LedgerWriter) -> str:
    """The same for the same request, so that the ledger takes one key however many APIs are asked for it."""
    if (caller := writer.caller) is None:
        return key_id_from(secrets.token_hex())
    states = key_states(writer.snapshot)
    ids = (key_id_from(caller.digest("key", count)) for count in itertools.count())
    return next(
        id_
        for id_ in ids
        if caller.idempotency_key or id_ not in states or (states[id_].state == "valid" and not states[id_].revoked_at)
    )


def _store_key(writer: LedgerWriter, key_id: str, fields: dict[str, Any], *beside: ControlEvent) -> NewKey:
    def stored() -> Key | None:
        return next((key for key in writer.snapshot.controls(Key) if key.id == key_id), None)

    def secret_for(salt: str | None) -> str:
        # It takes both the ledger and the caller's own secret to come to it again.
        known = writer.caller.secret if writer.caller else b""
        return secret_from(key_id, hmac.new(known or secrets.token_bytes(), f"{salt}".encode(), "sha256").hexdigest())

    if asker := _team_admin(writer):
        fields = delegated(asker, fields) | {"made_by": asker.id}
    salt, is_first = secrets.token_hex(16), not writer.snapshot.controls(Key)
    secret = secret_for(salt)
    key = checked(Key, **fields, id=key_id, digest=digest_of(secret.encode()), salt=salt)
    if stored() is None:
        writer.store_changes([key, *beside])
    if (found := stored()) is None or (asker and not may_manage(asker, found)):
        raise Conflict("Another key has this one's id. Ask again with another name or Idempotency-Key.")
    created, state = found.digest == key.digest, key_states(writer.snapshot)[key_id]
    if not created:
        secret = secret_for(found.salt)
    may_know = digest_of(secret.encode()) == found.digest and datetime.now(UTC) < found.when + SECRET_REPEATED_FOR
    return NewKey(key_id, secret if created or may_know else None, created, state, is_first)


def _team_admin(writer: LedgerWriter) -> Key | None:
    """The caller's key, unless it may manage every key."""
    if writer.caller is None or writer.caller.holder.role == "admin":
        return None
    return next(key for key in writer.snapshot.controls(Key) if key.id == writer.caller.holder.key_id)


def _expiry(writer: LedgerWriter, text: str | None) -> datetime | None:
    if text is None:
        return None
    if (time := _time_ahead(writer, "expires", text)) <= datetime.now(UTC):
        raise BadParameter("expires", f"{text} is not in the future.")
    return time


def _time_ahead(writer: LedgerWriter, field: str, text: str) -> datetime:
    now = datetime.now(UTC)
    try:
        time = parse_time(field, text, writer.snapshot.billing.zone, now)
    except BadParameter:
        raise BadParameter(field, "give a span from now (12h, 90d), a date (2027-06-30) or a time.") from None
    # Everywhere else a span counts back from now.
    return now + (now - time) if _SPAN.fullmatch(text) else time
