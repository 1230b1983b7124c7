"""The proxies that send heartbeats to this coordinator: who they are, what they serve, and their shares of each cap."""

import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from fleetmeter_control.coordinator.shares import split
from fleetmeter_core import aimd
from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.coordination import (
    HEARTBEAT_INTERVAL_S,
    SILENCE_MAX_S,
    CapShare,
    Heartbeat,
    HeartbeatReply,
    NodeLoad,
    Peer,
    ServerStatus,
    url_at,
)
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.caps import Standing

# A restarted coordinator leaves the shares as they were until every live proxy has had time to send a heartbeat.
WARM_UP_S = 3 * HEARTBEAT_INTERVAL_S
POLICY_REPEAT_S = 1
TURN_S = 2
SILENT_NODE_LISTED = timedelta(hours=24)
PLACEMENTS_QUEUED_MAX = 4096

_WILDCARDS = ("0.0.0.0", "::")


class Addresses(NamedTuple):
    """The two ends of a proxy's connection to the coordinator."""

    proxy: str
    coordinator: str


class CredentialStatus(NamedTuple):
    credential: str
    cap: int
    ceiling: int
    changed_at: datetime | None
    reason: str | None
    in_flight: int
    waiting: int


class Node(NamedTuple):
    node: str
    models: list[str]
    slots: int | None
    slots_in_use: int
    queue_depth: int
    last_seen_at: datetime
    alive: bool
    servers: list[ServerStatus]


@dataclass
class _Member:
    heartbeat: Heartbeat
    addresses: Addresses
    heard_at: float = 0
    peer: Peer | None = None
    # The version of the policy that it was last sent, and when.
    policy_sent: tuple[str, float] = ("", 0)
    granted: dict[str, int] = field(default_factory=dict)
    placements: dict[str, str] = field(default_factory=dict)

    def claim(self, credential: str) -> int:
        """The most that it can have in flight, whether or not the last reply has reached it."""
        demand = self.heartbeat.demands[credential]
        return max(demand.in_flight, demand.calls_max, self.granted.get(credential, 0))


class Fleet:
    def __init__(self, rule: AimdSettings, *, now: float) -> None:
        self.caps: Mapping[str, Standing] = {}
        self._rule = rule
        self._id = secrets.token_hex(8)
        self._started_at = now
        self._members: dict[str, _Member] = {}
        self._changes = 0
        self._departed: dict[str, Node] = {}

    def answer(self, heartbeat: Heartbeat, addresses: Addresses, now: float) -> HeartbeatReply:
        member = self._hear(heartbeat, addresses, now)
        if heartbeat.leaving:
            self._remove(heartbeat.proxy, now)
            # It was stopped on purpose, so nobody should miss its nodes.
            for node in heartbeat.loads.keys() | {server.node for server in heartbeat.servers}:
                self._departed.pop(node, None)
        warming_up = heartbeat.coordinator not in (None, self._id) and now - self._started_at < WARM_UP_S
        if warming_up or heartbeat.leaving:
            return HeartbeatReply(coordinator=heartbeat.coordinator, introduce=member.peer is None)
        version = f"{self._id}.{self._changes}"
        placements, member.placements = member.placements, {}
        return HeartbeatReply(
            coordinator=self._id,
            introduce=member.peer is None,
            peers_version=version,
            peers=None if heartbeat.peers_version == version else self._peers_of(member),
            free_slots=self._free_slots(member),
            shares={credential: self._share(member, credential, now) for credential in heartbeat.demands},
            placements=placements,
        )

    def needs_policy(self, heartbeat: Heartbeat, version: str, now: float) -> bool:
        """Whether to send the policy in reply.

        A proxy that refuses it, or is of a release that knows other fields, never reports its version. Sending it in
        every reply would keep both ends busy, so the same one is repeated only once a second.
        """
        member = self._members.get(heartbeat.proxy)
        if member is None or heartbeat.policy_version == version:
            return False
        sent_version, sent_at = member.policy_sent
        if needed := sent_version != version or now - sent_at >= POLICY_REPEAT_S or not heartbeat.policy_version:
            member.policy_sent = version, now
        return needed

    def forget_silent(self, now: float) -> None:
        for proxy in [proxy for proxy, member in self._members.items() if now - member.heard_at > SILENCE_MAX_S]:
            self._remove(proxy, now)

    def all_follow(self, policy_version: str) -> bool:
        return all(member.heartbeat.policy_version == policy_version for member in self._members.values())

    def _cap_of(self, credential: str) -> Standing:
        standing = self.caps.get(credential) or Standing(aimd.Cap(self._rule.start))
        return standing._replace(cap=aimd.within_bounds(standing.cap, self._rule))

    def credentials(self) -> list[CredentialStatus]:
        reported = [member.heartbeat.demands for member in self._members.values()]
        found = []
        for name in sorted(set(self.caps).union(*reported)):
            cap, _, changed_at, reason = self._cap_of(name)
            demands = [demands[name] for demands in reported if name in demands]
            in_flight, waiting = sum(it.in_flight for it in demands), sum(it.waiting for it in demands)
            found.append(
                CredentialStatus(name, cap.calls_max, self._rule.cap_max, changed_at, reason, in_flight, waiting)
            )
        return found

    def nodes(self, now: float) -> list[Node]:
        live: dict[str, Node] = {}
        for node in (node for member in self._members.values() for node in _nodes_of(member, now)):
            live[node.node] = _merged(live[node.node], node) if node.node in live else node
        return sorted((self._recently_departed() | live).values(), key=lambda node: node.node)

    def _hear(self, heartbeat: Heartbeat, addresses: Addresses, now: float) -> _Member:
        member = self._members.setdefault(heartbeat.proxy, _Member(heartbeat, addresses))
        member.heartbeat, member.addresses, member.heard_at = heartbeat, addresses, now
        if peer := heartbeat.introduction:
            # A proxy that was killed and is back has a new id, and its old self must not keep a share.
            for proxy, other in list(self._members.items()):
                if other is not member and other.peer and (other.peer.url, other.addresses) == (peer.url, addresses):
                    self._remove(proxy, now)
            member.peer = peer
            self._changes += 1
        for other in self._members.values():
            if heartbeat.placements and other is not member and len(other.placements) < PLACEMENTS_QUEUED_MAX:
                other.placements |= heartbeat.placements
        return member

    def _remove(self, proxy: str, now: float) -> None:
        self._departed = self._recently_departed()
        for node in _nodes_of(self._members.pop(proxy), now):
            self._departed[node.node] = node._replace(slots_in_use=0, queue_depth=0, alive=False, servers=[])
        self._changes += 1

    def _recently_departed(self) -> dict[str, Node]:
        oldest = datetime.now(UTC) - SILENT_NODE_LISTED
        return {name: node for name, node in self._departed.items() if node.last_seen_at > oldest}

    def _peers_of(self, member: _Member) -> list[Peer]:
        return [
            msgspec.structs.replace(other.peer, url=url)
            for other in self._members.values()
            if other is not member
            and other.peer
            and (url := peer_url(other.peer.url, other.addresses, member.addresses))
        ]

    def _free_slots(self, member: _Member) -> dict[str, int]:
        free: Counter[str] = Counter()
        for other in self._members.values():
            if other is not member:
                free.update({node: _free(load) for node, load in other.heartbeat.loads.items()})
        return dict(free)

    def _share(self, member: _Member, credential: str, now: float) -> CapShare:
        """Its part of the cap, but never what another proxy may still be using."""
        users = {proxy: user for proxy, user in self._members.items() if credential in user.heartbeat.demands}
        demands = {proxy: user.heartbeat.demands[credential] for proxy, user in users.items()}
        cap, _, changed_at, _ = self._cap_of(credential)
        wanted = {proxy: demand.in_flight + demand.waiting for proxy, demand in demands.items()}
        part = split(cap.calls_max, wanted, turn=int(now // TURN_S))[member.heartbeat.proxy]
        unclaimed = cap.calls_max - sum(user.claim(credential) for user in users.values() if user is not member)
        member.granted[credential] = max(min(part, unclaimed), 0)
        return CapShare(
            member.granted[credential], len(users), cap, to_microseconds(changed_at) if changed_at else None
        )


def peer_url(url: str, own: Addresses, asker: Addresses) -> str | None:
    """Where one proxy reaches another that listens at `url`, or None if it cannot."""
    parts = urlsplit(url)
    if parts.hostname in _WILDCARDS:
        # A proxy on the coordinator's own machine is wherever the asker finds the coordinator.
        return url_at(asker.coordinator if is_loopback(own.proxy) else own.proxy, parts.port, parts.scheme)
    same_machine = own.proxy == asker.proxy or (is_loopback(own.proxy) and is_loopback(asker.proxy))
    return url if same_machine or not is_loopback(parts.hostname or "") else None


def _free(load: NodeLoad) -> int:
    return max((load.slots or 0) - load.slots_in_use, 0)


def _nodes_of(member: _Member, now: float) -> list[Node]:
    seen_at = datetime.now(UTC) - timedelta(seconds=now - member.heard_at)
    deployments = member.peer.deployments if member.peer else []
    servers = member.heartbeat.servers
    # A node whose only server has never answered has no load, and is listed for that server's state.
    loads = dict.fromkeys((server.node for server in servers), NodeLoad(0, 0, 0)) | member.heartbeat.loads
    return [
        Node(
            node,
            sorted({deployment.model for deployment in deployments if deployment.node == node}),
            *load,
            seen_at,
            True,
            [server for server in servers if server.node == node],
        )
        for node, load in loads.items()
    ]


def _merged(one: Node, other: Node) -> Node:
    """Two proxies that go by one node's name."""
    return one._replace(
        models=sorted({*one.models, *other.models}),
        slots=(one.slots or 0) + (other.slots or 0) or None,
        slots_in_use=one.slots_in_use + other.slots_in_use,
        queue_depth=one.queue_depth + other.queue_depth,
        last_seen_at=max(one.last_seen_at, other.last_seen_at),
        servers=one.servers + other.servers,
    )
