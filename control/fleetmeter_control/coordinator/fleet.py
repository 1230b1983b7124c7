"""The proxies that send heartbeats to this coordinator: who they are, what they serve, and their shares of each cap."""

import logging
import math
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import islice

import msgspec

from fleetmeter_control.coordinator.member import (
    CredentialStatus,
    FleetState,
    Member,
    Node,
    as_dead,
    last_seen_at,
    merged_nodes,
    nodes_of,
    roles_of,
)
from fleetmeter_control.coordinator.peers import Addresses, PeerList
from fleetmeter_control.coordinator.roles import DEAD_LISTED, RoleStatus
from fleetmeter_control.coordinator.shares import CapShares
from fleetmeter_core import aimd
from fleetmeter_core.clock import OffsetNews, fleet_clock, steady_s
from fleetmeter_core.coordination import (
    HEARTBEAT_INTERVAL_S,
    SILENCE_MAX_S,
    CapShare,
    Heartbeat,
    HeartbeatReply,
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
# Proxies report less often rather than pass this rate together, but always twice within the silence that means death.
HEARTBEATS_PER_S, INTERVAL_MAX_S = 500, 0.4 * SILENCE_MAX_S
# A proxy hears of the latest placements since its last heartbeat: this many, divided by the number of proxies.
PLACEMENTS_MAX = 32_768
# Each change of the peers is sent to them all. So for each time this many, changes gather for one more second.
_PEERS_PER_SECOND = 100

log = logging.getLogger(__name__)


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
        self._members: dict[str, Member] = {}
        # Those that are not reporting. What a predecessor saw alive is listed so until it has had time to report.
        self._departed = {node.node: node for node in saved.nodes} if saved else {}
        by_name = {role.name: role for role in saved.roles if role.role == "proxy"} if saved else {}
        self._absent = {proxy: by_name[name] for proxy, name in saved.proxies.items()} if saved else {}
        self._awaited = {proxy for proxy, role in self._absent.items() if role.state == "up"} if saved else None
        self._clock_news = OffsetNews()
        # These are kept up as heartbeats come, so that a reply need not go through all the members.
        self._shares = defaultdict[str, CapShares](CapShares)
        self._free: dict[str, int] = {}
        self._peers, self._peers_listed_at = PeerList("", ()), -math.inf
        # The proxy, the job and its node, and how many there have been.
        self._placements = deque[tuple[str, str, str]](maxlen=PLACEMENTS_MAX)
        self._placement_count = 0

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
        peers, own_id = self._listed_peers(now), member.peer and member.peer.id
        is_behind = heartbeat.peers_version != peers.version
        return HeartbeatReply(
            coordinator=self.id,
            introduce=member.peer is None,
            peers_version=peers.version,
            peers=[peer for peer in peers.seen_from(addresses) if peer.id != own_id] if is_behind else None,
            free_slots=_add_slots(self._free.copy(), _free_slots(heartbeat), -1),
            shares={credential: self._share(member, credential, now) for credential in heartbeat.demands},
            placements=self._placements_for(member),
            time_s=fleet_clock.seconds(),
            interval_s=min(max(len(self._members) / HEARTBEATS_PER_S, HEARTBEAT_INTERVAL_S), INTERVAL_MAX_S),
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
        def follows(member: Member) -> bool:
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
            self._departed = {
                name: as_dead(node) for name, node in self._departed.items() if node.last_seen_at > oldest
            }
            absent = {proxy: msgspec.structs.replace(role, state="down") for proxy, role in self._absent.items()}
            self._absent = {proxy: role for proxy, role in absent.items() if not role.is_forgotten}
            # Not sooner, since a heartbeat that waited through a freeze tells an old time.
            self._set_time(now)

    def state(self, now: float) -> FleetState:
        live: dict[str, Node] = {}
        roles = {role.name: [role] for role in self._absent.values()}
        proxies = {proxy: role.name for proxy, role in self._absent.items()}
        for proxy, member in self._members.items():
            for node in nodes_of(member, now):
                live[node.node] = merged_nodes(live[node.node], node) if node.node in live else node
            if name := member.name:
                roles[name], proxies[proxy] = roles_of(member, name, now), name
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

    def _hear(self, heartbeat: Heartbeat, addresses: Addresses, now: float) -> Member:
        inherited = heartbeat.coordinator not in (None, self.id)
        member = self._members.get(heartbeat.proxy)
        self._count(heartbeat.proxy, member.heartbeat if member else None, heartbeat)
        is_new = member is None
        if member is None:
            member = Member(heartbeat, addresses, inherited, placements_told=self._placement_count)
            self._members[heartbeat.proxy] = member
        member.heartbeat, member.addresses, member.heard_at = heartbeat, addresses, now
        member.clock_origin_s = heartbeat.clock_s and heartbeat.clock_s - steady_s()
        if peer := heartbeat.introduction:
            member.peer = peer
            # A proxy that was killed and is back has a new id, and its old self must not keep a share.
            for proxy, other in list(self._members.items()):
                if other is not member and other.peer and (other.peer.url, other.addresses) == (peer.url, addresses):
                    self._remove(proxy, now)
            self._absent.pop(heartbeat.proxy, None)
            name = member.name
            for proxy in [proxy for proxy, role in self._absent.items() if role.name == name]:
                self._end(proxy)
            for node in member.nodes:
                self._departed.pop(node, None)
            self.changes += 1
        if is_new:
            self._set_time(now)
        self._placements.extend((heartbeat.proxy, job, node) for job, node in heartbeat.placements.items())
        self._placement_count += len(heartbeat.placements)
        return member

    def _remove(self, proxy: str, now: float) -> None:
        member = self._members.pop(proxy)
        self._count(proxy, member.heartbeat, None)
        self._departed |= {node.node: as_dead(node) for node in nodes_of(member, now)}
        if name := member.name:
            self._absent[proxy] = RoleStatus("proxy", name, "down", last_seen_at(member, now))
        self.changes += 1

    def _end(self, proxy: str) -> None:
        self._absent.pop(proxy, None)
        self.ended.add(proxy)
        if self._awaited:
            self._awaited.discard(proxy)

    def _count(self, proxy: str, before: Heartbeat | None, after: Heartbeat | None) -> None:
        """Put a proxy's heartbeat in the place of its last, in the fleet's free slots and demands."""
        _add_slots(self._free, _free_slots(before), -1)
        _add_slots(self._free, _free_slots(after), +1)
        demands = after.demands if after else {}
        for credential in demands.keys() | (before.demands if before else ()):
            self._shares[credential].note(proxy, demands.get(credential))
            if not self._shares[credential].demands:
                del self._shares[credential]

    def _listed_peers(self, now: float) -> PeerList:
        version, pause_s = f"{self.id}.{self.changes}", len(self._members) // _PEERS_PER_SECOND
        if version != self._peers.version and not (pause_s and now - self._peers_listed_at < pause_s):
            peers = ((member.peer, member.addresses) for member in self._members.values() if member.peer)
            self._peers, self._peers_listed_at = PeerList(version, peers), now
        return self._peers

    def _placements_for(self, member: Member) -> dict[str, str]:
        count = min(self._placement_count - member.placements_told, PLACEMENTS_MAX // len(self._members))
        member.placements_told, latest = self._placement_count, list(islice(reversed(self._placements), count))
        return {job: node for proxy, job, node in reversed(latest) if proxy != member.heartbeat.proxy}

    def _share(self, member: Member, credential: str, now: float) -> CapShare:
        shares, (cap, _, changed_at, _) = self._shares[credential], self._cap_of(credential)
        granted = shares.grant(member.heartbeat.proxy, cap.calls_max, turn=int(now // TURN_S))
        return CapShare(granted, len(shares.demands), cap.shared, to_microseconds(changed_at) if changed_at else None)


def _free_slots(heartbeat: Heartbeat | None) -> dict[str, int]:
    loads = heartbeat.loads if heartbeat else {}
    return {node: max((load.slots or 0) - load.slots_in_use, 0) for node, load in loads.items()}


def _add_slots(totals: dict[str, int], slots: Mapping[str, int], sign: int) -> dict[str, int]:
    """A node that has none free is left out."""
    for node, count in slots.items():
        if total := totals.pop(node, 0) + sign * count:
            totals[node] = total
    return totals


def agreed_time(own_s: float, others_s: Iterable[float], so_far_s: float | None = None) -> float:
    """The coordinator's own, unless more than half of all the clocks are far ahead of it, or far behind.

    The time that the fleet has gone by so far breaks a tie, as between the coordinator and the first proxy to report.
    """
    clocks = [own_s, *others_s]
    clocks = sorted(clocks if so_far_s is None or len(clocks) % 2 else [*clocks, so_far_s])
    low, high = clocks[(len(clocks) - 1) // 2], clocks[len(clocks) // 2]
    return low if low - own_s > OUTVOTED_S else high if own_s - high > OUTVOTED_S else own_s
