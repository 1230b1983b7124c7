"""Who is alive: each proxy, model server, shipper, worker and API."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Literal

import msgspec

from fleetmeter_control.presence import PRESENCE_FOLDER, Presence
from fleetmeter_core.clock import STALLED_AFTER_S, fleet_clock
from fleetmeter_warehouse.shared_state import SharedState

# A process that has died is listed for this long, unless it comes back.
DEAD_LISTED = timedelta(hours=24)

type RoleName = Literal["proxy", "server", "shipper", "worker", "api"]
type RoleState = Literal["up", "stalled", "down"]


class RoleStatus(msgspec.Struct, frozen=True):
    """A role and a name together stay the same through restarts."""

    role: RoleName
    name: str
    state: RoleState
    last_seen_at: datetime | None
    # How far a proxy's machine's clock is ahead of the fleet's.
    clock_offset_s: float | None = None
    # Where a live proxy listens.
    url: str | None = None

    @property
    def is_forgotten(self) -> bool:
        now = fleet_clock.now()
        return self.state == "down" and now - (self.last_seen_at or now) > DEAD_LISTED


def shipper_status(owner: RoleStatus, stalled: bool | None) -> list[RoleStatus]:
    """A shipper is part of another process, and is not missed apart from it."""
    if stalled is None or owner.state == "down":
        return []
    return [RoleStatus("shipper", f"{owner.role} {owner.name}", "stalled" if stalled else "up", owner.last_seen_at)]


def read_presences(state: SharedState) -> dict[str, Presence]:
    return {name: found for name in state.names(PRESENCE_FOLDER) if (found := state.load(name, Presence))}


class Roster:
    """The workers and the APIs, judged by whether their files in the shared state still change."""

    def __init__(self, remembered: Iterable[RoleStatus], *, now: float) -> None:
        self._known_dead = {(it.role, it.name, it.last_seen_at) for it in remembered if it.state == "down"}
        # Each file, and when it was seen to change.
        self._seen: dict[str, tuple[Presence, float]] = {}
        self._looked_at = now
        self._worker_seen_at = now - STALLED_AFTER_S if ("worker", "", None) in self._known_dead else now

    def update(self, presences: Mapping[str, Presence], now: float) -> list[str]:
        """Return the files of processes that are long dead."""
        seen, self._seen, self._looked_at = self._seen, {}, now
        for file, presence in presences.items():
            if file in seen and seen[file][0] == presence:
                self._seen[file] = seen[file]
            else:
                is_dead = (presence.role, presence.name, presence.at) in self._known_dead
                self._seen[file] = presence, now - STALLED_AFTER_S * is_dead
            if presence.role == "worker":
                self._worker_seen_at = now
        return [file for file, seen in self._seen.items() if self._status(*seen).is_forgotten]

    def knows_token(self, digest: str) -> bool:
        return any(presence.token_digest == digest for presence, _ in self._seen.values())

    def roles(self) -> list[RoleStatus]:
        found = []
        for presence, changed_at in self._seen.values():
            status = self._status(presence, changed_at)
            found += [status, *shipper_status(status, presence.shipper_stalled)]
        # A worker that was stopped cleanly is not missed, unless it was the last.
        if self._looked_at - self._worker_seen_at >= STALLED_AFTER_S:
            found.append(RoleStatus("worker", "", "down", None))
        return found

    def _status(self, presence: Presence, changed_at: float) -> RoleStatus:
        is_silent = self._looked_at - changed_at >= STALLED_AFTER_S
        state: RoleState = "down" if is_silent else "stalled" if presence.stalled else "up"
        return RoleStatus(presence.role, presence.name, state, presence.at)
