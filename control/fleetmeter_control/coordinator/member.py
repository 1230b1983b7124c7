"""One proxy as the coordinator knows it, and the fleet's state as it is shown and saved."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from fleetmeter_control.coordinator.peers import Addresses
from fleetmeter_control.coordinator.roles import RoleStatus, shipper_status
from fleetmeter_core.clock import fleet_clock, steady_s
from fleetmeter_core.coordination import (
    Heartbeat,
    NodeLoad,
    Peer,
    ServerStatus,
)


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
class Member:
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
    # How many of the fleet's placements it has been told of, or has missed.
    placements_told: int = 0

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


def last_seen_at(member: Member, now: float) -> datetime:
    return fleet_clock.now() - timedelta(seconds=now - member.heard_at)


def as_dead(node: Node) -> Node:
    return node._replace(slots_in_use=0, queue_depth=0, alive=False, servers=[])


def roles_of(member: Member, name: str, now: float) -> list[RoleStatus]:
    seen_at, origin_s = last_seen_at(member, now), member.clock_origin_s
    offset_s = origin_s and round(origin_s + steady_s() - fleet_clock.seconds(), 1) + 0.0
    proxy = RoleStatus("proxy", name, "up", seen_at, offset_s, member.peer.url if member.peer else None)
    servers = [
        RoleStatus("server", f"{server.node}/{server.upstream}", "down" if server.state == "down" else "up", seen_at)
        for server in member.heartbeat.servers
    ]
    return [proxy, *servers, *shipper_status(proxy, member.heartbeat.shipper_stalled)]


def nodes_of(member: Member, now: float) -> list[Node]:
    seen_at = last_seen_at(member, now)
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


def merged_nodes(one: Node, other: Node) -> Node:
    """Two proxies that go by one node's name."""
    return one._replace(
        models=sorted({*one.models, *other.models}),
        slots=(one.slots or 0) + (other.slots or 0) or None,
        slots_in_use=one.slots_in_use + other.slots_in_use,
        queue_depth=one.queue_depth + other.queue_depth,
        last_seen_at=max(one.last_seen_at, other.last_seen_at),
        servers=one.servers + other.servers,
    )
