"""The keys, and when each was last used."""

from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import partial
from typing import Literal
from urllib.parse import quote

import pyarrow as pa

from fleetmeter_core.events.admission import Key, KeyRevocation, Role
from fleetmeter_core.events.fields import CLOCK_LEAD_MAX
from fleetmeter_core.times import from_microseconds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.ledger.storage import Storage
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.schema import TAGS, TIME
from fleetmeter_warehouse.shared_state import STATE_FOLDER

# Beside the ledger's files, where every API can reach it. A file's time is when its key last used an API.
_USES_FOLDER = f"{STATE_FOLDER}/key-uses"


@dataclass
class KeyState:
    """`revoked_at` is in the future during a rotation's overlap."""

    id: str
    role: Role
    tenant: str | None
    name: str | None
    created_at: datetime
    revoked_at: datetime | None
    user: str | None
    tags: dict[str, str] | None
    state: Literal["valid", "expired", "revoked"]
    expires_at: datetime | None
    models: tuple[str, ...] | None
    rpm: int | None
    tpm: int | None
    concurrency: int | None
    replaces: str | None
    made_by: str | None


_COPIED = [field.name for field in fields(KeyState) if field.name in Key.__struct_fields__]
_SCHEMA = pa.schema(
    {field.name: TIME if field.name.endswith("_at") else pa.string() for field in fields(KeyState)}
    | dict.fromkeys(("rpm", "tpm", "concurrency"), pa.int64())
    | {"tags": TAGS, "models": pa.list_(pa.string()), "last_used_at": TIME}
)


def key_states(snapshot: Snapshot) -> dict[str, KeyState]:
    """By id, oldest first."""
    now = datetime.now(UTC)
    states = {
        key.id: KeyState(
            **{name: getattr(key, name) for name in _COPIED},
            created_at=key.when,
            revoked_at=None,
            state="expired" if key.expires_at and key.expires_at <= now else "valid",
        )
        for key in snapshot.controls(Key)
    }
    for revocation in snapshot.controls(KeyRevocation):
        if state := states.get(revocation.key_id):
            end = revocation.effective_at or revocation.when
            state.revoked_at = min(end, state.revoked_at or end)
            if revocation.effective_at is None or end <= now:
                state.state = "revoked"
    return states


def key_list(reader: Reader, tenant: str | None = None) -> pa.Table:
    states = [state for state in key_states(reader.snapshot).values() if tenant in (None, state.tenant)]
    calls = _last_calls(reader, {state.id: state.created_at for state in states if state.role == "tenant"})
    storage = reader.database.ledger.storage
    try:
        requests = storage.times_in(_USES_FOLDER)
    except FileNotFoundError:
        requests = {}

    def last_use(key_id: str) -> datetime | None:
        return max(filter(None, (calls.get(key_id), requests.get(_use_path(key_id)))), default=None)

    return pa.Table.from_pylist([vars(state) | {"last_used_at": last_use(state.id)} for state in states], _SCHEMA)


def note_use(storage: Storage, key_id: str) -> None:
    storage.write(_use_path(key_id), b"\n")


def _use_path(key_id: str) -> str:
    return f"{_USES_FOLDER}/{quote(key_id, safe='')}.used"


def _last_calls(reader: Reader, created_at: dict[str, datetime]) -> dict[str, datetime]:
    """It goes back through the calls only as far as a key that it has not met could have made one."""
    snapshot, last = reader.snapshot, dict[str, datetime]()

    def last_in(file: DataFile) -> pa.Table:
        calls = snapshot.store.read(file, ["key_id", "ended_at"])
        return calls.group_by("key_id").aggregate([("ended_at", "max")])

    # For each key, the time before which no call can be its last.
    floors = {key_id: time - CLOCK_LEAD_MAX for key_id, time in created_at.items()}
    for file in sorted(snapshot.files("call"), key=lambda file: -file.last_us):
        if not floors or from_microseconds(file.last_us) <= min(floors.values()):
            break
        reader.check_not_stopped()
        rows = reader.database.sums.get(("last calls", file.name), [file], partial(last_in, file))
        for key_id, ended_at in zip(rows["key_id"].to_pylist(), rows["ended_at_max"].to_pylist(), strict=True):
            if key_id in floors and (key_id not in last or ended_at > last[key_id]):
                last[key_id] = floors[key_id] = ended_at
    return last
