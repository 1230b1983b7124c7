"""The proxies that send heartbeats to this coordinator: who they are, what they serve, and their shares of each cap."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from fleetmeter_control.coordinator.roles import DEAD_LISTED, RoleStatus, shipper_status
from fleetmeter_control.coordinator.shares import split
from fleetmeter_core import aimd
from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.clock import OffsetNews, fleet_clock, steady_s
from fleetmeter_core.coordination import (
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

# A new coordinator grants no money and moves no share until its predecessor's proxies have reported, or for this long.
WARM_UP_S = 3.0
# The coordinator's clock gives the fleet's time, unless most machines differ from it by more than this.
OUTVOTED_S = 60
POLICY_REPEAT_S = 1
TURN_S = 2
PLACEMENTS_QUEUED_MAX = 4096

_WILDCARDS = ("0.0.0.0", "::")

log = logging.getLogger(__name__)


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
    # The sum of its upstreams' own `slots`, if they all have some.
    slots: int | None = None
    out_of_money: bool = False


class Node(NamedTuple):
    node: str
    models: list[str]
    slots: int | None
    slots_in_use: int
    queue_depth: int
    last_seen_at: datetime
    alive: bool
    servers: list[ServerStatus]


class FleetState(msgspec.Struct, kw_only=True):
    """What the coordinator knows of the fleet, as it saves it for standbys and successors."""

    nodes: list[Node] = []
    credentials: list[CredentialStatus] = []
    roles: list[RoleStatus] = []
    # The name of each proxy's role, by the id of its process.
    proxies: dict[str, str] = {}


@dataclass
class _Member:
    heartbeat: Heartbeat
    addresses: Addresses
    # Whether another coordinator answered it before this one.
    inherited: bool
    heard_at: float = 0
    peer: Peer | None = None
    # The version of the policy that it was last sent, when, and when first.
    policy_sent: tuple[str, float, float] = ("", 0, 0)
    # Its machine's clock less this one's steady time.
    clock_origin_s: float | None = None
    granted: dict[str, int] = field(default_factory=dict)
    placements: dict[str, str] = field(default_factory=dict)

    def claim(self, credential: str) -> int:
        """The most that it can have in flight, whether or not the last reply has reached it."""
        demand = self.heartbeat.demands[credential]
        return max(demand.in_flight, demand.calls_max, self.granted.get(credential, 0))

    def servers_of(self, credential: str) -> list[ServerStatus]:
        deployments = self.peer.deployments if self.peer else []
        upstreams = {deployment.upstream for deployment in deployments if deployment.credential == credential}
        return [server for server in self.heartbeat.servers if server.upstream in upstreams]

    @property
    def nodes(self) -> set[str]:
        return self.heartbeat.loads.keys() | {server.node for server in self.heartbeat.servers}

    @property
    def name(self) -> str | None:
        """Unlike its id, this is the same after a restart."""
        if self.peer is None:
            return None
        port = urlsplit(self.peer.url).netloc.rpartition(":")[2]
        # A proxy in front of several nodes must not send an operator to one of them.
        host = min(self.nodes) if len(self.nodes) == 1 else self.heartbeat.machine or self.addresses.proxy
        return f"{host}:{port}"


class Fleet:
    def __init__(self, rule: AimdSettings, saved: FleetState | None = None, *, machine: str = "", now: float) -> None:
        self.id = secrets.token_hex(8)
        self.caps: Mapping[str, Standing] = {}
        # How often a proxy has come or gone.
        self.changes = 0
        # The proxies that were stopped or restarted, until the caller takes them.
        self.ended: set[str] = set()
        self._rule, self._machine = rule, machine
        self._started_at = self._pardoned_at = self._time_stood_at = now
        self._members: dict[str, _Member] = {}
        # Those that are not reporting. What a predecessor saw alive is listed so until it has had time to report.
        self._departed = {node.node: node for node in saved.nodes} if saved else {}
        by_name = {role.name: role for role in saved.roles if role.role == "proxy"} if saved else {}
        self._absent = {proxy: by_name[name] for proxy, name in saved.proxies.items()} if saved else {}
        self._awaited = {proxy for proxy, role in self._absent.items() if role.state == "up"} if saved else None
        self._clock_news = OffsetNews()

    def answer(self, heartbeat: Heartbeat, addresses: Addresses, now: float) -> HeartbeatReply:
        member = self._hear(heartbeat, addresses, now)
        if heartbeat.leaving:
            self._remove(heartbeat.proxy, now)
            self._end(heartbeat.proxy)
            # It was stopped on purpose, so nobody should miss its nodes.
            for node in member.nodes:
                self._departed.pop(node, None)
        if heartbeat.leaving or (member.inherited and self.is_warming_up(now)):
            return HeartbeatReply(coordinator=self.id, introduce=member.peer is None)
        version = f"{self.id}.{self.changes}"
        placements, member.placements = member.placements, {}
        return HeartbeatReply(
            coordinator=self.id,
            introduce=member.peer is None,
            peers_version=version,
            peers=None if heartbeat.peers_version == version else self._peers_of(member),
            free_slots=self._free_slots(member),
            shares={credential: self._share(member, credential, now) for credential in heartbeat.demands},
            placements=placements,
            time_s=fleet_clock.seconds(),
        )

    def is_live(self, proxy: str) -> bool:
        """Whether it is reporting, and has told this coordinator of all its reservations and calls."""
        member = self._members.get(proxy)
        return member is not None and member.heartbeat.coordinator == self.id and not member.heartbeat.behind

    def is_warming_up(self, now: float) -> bool:
        if now - self._started_at >= WARM_UP_S:
            return False
        if self._awaited is None:
            # Nothing says who belongs to the fleet, so only a new one can do without the wait.
            return not self._members or any(member.inherited for member in self._members.values())
        return not all(map(self.is_live, self._awaited))

    def needs_policy(self, heartbeat: Heartbeat, version: str, now: float) -> bool:
        """Whether to send the policy in reply.

        A proxy that refuses it, or is of a release that knows other fields, never reports its version. Sending it in
        every reply would keep both ends busy, so the same one is repeated only once a second.
        """
        member = self._members.get(heartbeat.proxy)
        if member is None or heartbeat.policy_version == version:
            return False
        sent_version, sent_at, first_sent_at = member.policy_sent
        if needed := sent_version != version or now - sent_at >= POLICY_REPEAT_S or not heartbeat.policy_version:
            member.policy_sent = version, now, first_sent_at if sent_version == version else now
        return needed

    def all_follow(self, policy_version: str, now: float) -> bool:
        def follows(member: _Member) -> bool:
            version, sent_at, first_sent_at = member.policy_sent
            # One that never reports the version has got it all the same, if it has come back for it.
            was_repeated = version == policy_version and sent_at - first_sent_at >= POLICY_REPEAT_S
            return was_repeated or member.heartbeat.policy_version == policy_version

        awaits_some = self._awaited and self.is_warming_up(now)
        return not awaits_some and all(map(follows, self._members.values()))

    @property
    def all_ship(self) -> bool:
        return not any(member.heartbeat.shipper_stalled for member in self._members.values())

    def pardon(self, now: float) -> None:
        """No heartbeat could be heard until now, through no fault of the proxies."""
        self._pardoned_at = now

    def tend(self, now: float) -> None:
        """Take the silent proxies for dead, and set the fleet's time."""
        if now - self._pardoned_at > SILENCE_MAX_S:
            for proxy in [proxy for proxy, member in self._members.items() if now - member.heard_at > SILENCE_MAX_S]:
                self._remove(proxy, now)
            oldest = fleet_clock.now() - DEAD_LISTED
            self._departed = {name: _dead(node) for name, node in self._departed.items() if node.last_seen_at > oldest}
            absent = {proxy: msgspec.structs.replace(role, state="down") for proxy, role in self._absent.items()}
            self._absent = {proxy: role for proxy, role in absent.items() if not role.is_forgotten}
            # Not sooner, since a heartbeat that waited through a freeze tells an old time.
            self._set_time(now)

    def state(self, now: float) -> FleetState:
        live: dict[str, Node] = {}
        roles = {role.name: [role] for role in self._absent.values()}
        proxies = {proxy: role.name for proxy, role in self._absent.items()}
        for proxy, member in self._members.items():
            for node in _nodes_of(member, now):
                live[node.node] = _merged(live[node.node], node) if node.node in live else node
            if name := member.name:
                roles[name], proxies[proxy] = _roles_of(member, name, now), name
        return FleetState(
            nodes=sorted((self._departed | live).values(), key=lambda node: node.node),
            credentials=self._credentials(),
            roles=[role for of_proxy in roles.values() for role in of_proxy],
            proxies=proxies,
        )

    def _set_time(self, now: float) -> None:
        own_s = time.time() - steady_s()
        origins_s, so_far_s = {}, None
        for member in self._members.values():
            if member.clock_origin_s and member.heartbeat.machine != self._machine:
                origins_s[member.heartbeat.machine] = member.clock_origin_s
                if (offset_s := member.heartbeat.clock_offset_s) is not None:
                    so_far_s = member.clock_origin_s - offset_s
        agreed_s = agreed_time(own_s, origins_s.values(), so_far_s)
        if so_far_s is None or abs(agreed_s - so_far_s) <= OUTVOTED_S:
            self._time_stood_at = now
        elif now - self._time_stood_at < SILENCE_MAX_S:
            # Before a long leap each machine must have voted again, since its clock may be right by now.
            agreed_s = so_far_s
        fleet_clock.learn(agreed_s + steady_s())
        if news := self._clock_news.of(fleet_clock.offset_s):
            log.warning("The clock of this machine %s", news)

    def _cap_of(self, credential: str) -> Standing:
        standing = self.caps.get(credential) or Standing(aimd.Cap(self._rule.start))
        return standing._replace(cap=aimd.within_bounds(standing.cap, self._rule))

    def _credentials(self) -> list[CredentialStatus]:
        reported = [member.heartbeat.demands for member in self._members.values()]
        found = []
        for name in sorted(set(self.caps).union(*reported)):
            cap, _, changed_at, reason = self._cap_of(name)
            demands = [demands[name] for demands in reported if name in demands]
            in_flight, waiting = sum(it.in_flight for it in demands), sum(it.waiting for it in demands)
            servers = [server for member in self._members.values() for server in member.servers_of(name)]
            slots = sum(it.slots or 0 for it in servers) if servers and all(it.slots for it in servers) else None
            status = name, cap.calls_max, self._rule.cap_max, changed_at, reason, in_flight, waiting
            found.append(CredentialStatus(*status, slots, any(server.out_of_money for server in servers)))
        return found

    def _hear(self, heartbeat: Heartbeat, addresses: Addresses, now: float) -> _Member:
        inherited = heartbeat.coordinator not in (None, self.id)
        is_new = heartbeat.proxy not in self._members
        member = self._members.setdefault(heartbeat.proxy, _Member(heartbeat, addresses, inherited))
        member.heartbeat, member.addresses, member.heard_at = heartbeat, addresses, now
        member.clock_origin_s = heartbeat.clock_s and heartbeat.clock_s - steady_s()
        if peer := heartbeat.introduction:
            member.peer = peer
            # A proxy that was killed and is back has a new id, and its old self must not keep a share.
            for proxy, other in list(self._members.items()):
                if other is not member and other.peer and (other.peer.url, other.addresses) == (peer.url, addresses):
                    self._remove(proxy, now)
            self._absent.pop(heartbeat.proxy, None)
            for proxy in [proxy for proxy, role in self._absent.items() if role.name == member.name]:
                self._end(proxy)
            for node in member.nodes:
                self._departed.pop(node, None)
            self.changes += 1
        if is_new:
            self._set_time(now)
        for other in self._members.values():
            if heartbeat.placements and other is not member and len(other.placements) < PLACEMENTS_QUEUED_MAX:
                other.placements |= heartbeat.placements
        return member

    def _remove(self, proxy: str, now: float) -> None:
        member = self._members.pop(proxy)
        self._departed |= {node.node: _dead(node) for node in _nodes_of(member, now)}
        if name := member.name:
            self._absent[proxy] = RoleStatus("proxy", name, "down", _seen_at(member, now))
        self.changes += 1

    def _end(self, proxy: str) -> None:
        self._absent.pop(proxy, None)
        self.ended.add(proxy)
        if self._awaited:
            self._awaited.discard(proxy)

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
            member.granted[credential], len(users), cap.shared, to_microseconds(changed_at) if changed_at else None
        )


def peer_url(url: str, own: Addresses, asker: Addresses) -> str | None:
    """Where one proxy reaches another that listens at `url`, or None if it cannot."""
    parts = urlsplit(url)
    if parts.hostname in _WILDCARDS:
        # A proxy on the coordinator's own machine is wherever the asker finds the coordinator.
        return url_at(asker.coordinator if is_loopback(own.proxy) else own.proxy, parts.port, parts.scheme)
    same_machine = own.proxy == asker.proxy or (is_loopback(own.proxy) and is_loopback(asker.proxy))
    return url if same_machine or not is_loopback(parts.hostname or "") else None


def agreed_time(own_s: float, others_s: Iterable[float], so_far_s: float | None = None) -> float:
    """The coordinator's own, unless more than half of all the clocks are far ahead of it, or far behind.

    The time that the fleet has gone by so far breaks a tie, as between the coordinator and the first proxy to report.
    """
    clocks = [own_s, *others_s]
    clocks = sorted(clocks if so_far_s is None or len(clocks) % 2 else [*clocks, so_far_s])
    low, high = clocks[(len(clocks) - 1) // 2], clocks[len(clocks) // 2]
    return low if low - own_s > OUTVOTED_S else high if own_s - high > OUTVOTED_S else own_s


def _free(load: NodeLoad) -> int:
    return max((load.slots or 0) - load.slots_in_use, 0)


def _seen_at(member: _Member, now: float) -> datetime:
    return fleet_clock.now() - timedelta(seconds=now - member.heard_at)


def _dead(node: Node) -> Node:
    return node._replace(slots_in_use=0, queue_depth=0, alive=False, servers=[])


def _roles_of(member: _Member, name: str, now: float) -> list[RoleStatus]:
    seen_at, origin_s = _seen_at(member, now), member.clock_origin_s
    offset_s = origin_s and round(origin_s + steady_s() - fleet_clock.seconds(), 1) + 0.0
    proxy = RoleStatus("proxy", name, "up", seen_at, offset_s, member.peer.url if member.peer else None)
    servers = [
        RoleStatus("server", f"{server.node}/{server.upstream}", "down" if server.state == "down" else "up", seen_at)
        for server in member.heartbeat.servers
    ]
    return [proxy, *servers, *shipper_status(proxy, member.heartbeat.shipper_stalled)]


def _nodes_of(member: _Member, now: float) -> list[Node]:
    seen_at = _seen_at(member, now)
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
