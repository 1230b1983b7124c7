"""The background task that sends heartbeats to the coordinator, and applies what the coordinator replies."""

import asyncio
import contextlib
import logging
import time
from itertools import islice
from time import monotonic

from fleetmeter_core.clock import fleet_clock, steady_s
from fleetmeter_core.coordination import (
    HEARTBEAT_INTERVAL_S,
    HEARTBEAT_PATH,
    SILENCE_MAX_S,
    Heartbeat,
    HeartbeatReply,
    Peer,
)
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.policy import Policy
from fleetmeter_producers.proxy.admission.affinity import Affinity
from fleetmeter_producers.proxy.admission.client import NoAnswer
from fleetmeter_producers.proxy.admission.link import CoordinatorLink
from fleetmeter_producers.proxy.admission.node_clock import NodeClock
from fleetmeter_producers.proxy.admission.peers import Peers
from fleetmeter_producers.proxy.admission.pools import Pools
from fleetmeter_producers.proxy.admission.reservations import Reservations
from fleetmeter_producers.proxy.admission.slot_leases import SlotLeases

# News waits this long, so that a busy proxy sends one heartbeat for many calls.
GATHER_S = 0.01
URGENT_INTERVAL_S = 0.1
SETTLED_PER_HEARTBEAT_MAX = 2000

log = logging.getLogger(__name__)


class Heartbeats:
    def __init__(
        self,
        link: CoordinatorLink,
        pools: Pools,
        reservations: Reservations,
        peers: Peers,
        affinity: Affinity,
        slots: SlotLeases,
    ) -> None:
        self._link, self._pools, self._reservations = link, pools, reservations
        self._peers, self._affinity, self._leases = peers, affinity, slots
        # Where peers reach this proxy, once it listens.
        self.url: str | None = None
        self.trouble: str | None = None
        self._clock = NodeClock(link.data_dir)
        self._introduced: Peer | None = None
        self._renewed_at = 0.0
        # The coordinator asks for a longer one in a large fleet.
        self._interval_s = HEARTBEAT_INTERVAL_S
        self._complained = False

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(URGENT_INTERVAL_S if self._is_urgent() else self._interval_s):
                    await self._link.news.wait()
                await asyncio.sleep(GATHER_S if self._link.in_touch else URGENT_INTERVAL_S)
            try:
                await self.heartbeat()
            except Exception:
                # If this loop ended, revoked keys would stay in force with nobody the wiser.
                log.exception("A heartbeat to the coordinator failed.")

    async def heartbeat(self, *, leaving: bool = False) -> None:
        self._link.news.clear()
        for _ in range(len(self._link.named) or 1):
            try:
                answered = self._link.find() is not None and await self._exchange(leaving)
                self.trouble = None
                if answered:
                    break
            except (NoAnswer, FleetmeterError) as failure:
                self.trouble = str(failure)
            self._link.note_silence()
        if not self._link.in_touch:
            self._go_alone()
        elif self._complained:
            self._complained = False
            log.warning("The coordinator is back.")

    async def _exchange(self, leaving: bool) -> bool:
        heartbeat, sent_at_s = self._compose(leaving), steady_s()
        try:
            reply = await self._link.post(
                HEARTBEAT_PATH, heartbeat, HeartbeatReply, timeout_s=1 if leaving else SILENCE_MAX_S / 2
            )
        except NoAnswer as failure:
            if failure.status in (401, 403):
                self._link.shut_out()
            elif failure.status == 400:
                # A call that the coordinator cannot read must not block later heartbeats. The ledger brings its cost.
                self._reservations.settled |= dict.fromkeys(heartbeat.settled)
            raise
        if reply.time_s is not None:
            self._clock.learn(reply.time_s, steady_s() - sent_at_s)
        self._reservations.acknowledge(heartbeat)
        if reply.coordinator != self._link.coordinator:
            self._reservations.repeat_latest()
            self._renewed_at = 0
            self._link.news.set()
        # From here on, no grant of an earlier coordinator is taken, so the next heartbeat tells this one of all.
        self._link.coordinator = reply.coordinator
        self._introduced = None if reply.introduce else heartbeat.introduction or self._introduced
        await self._apply(reply)
        self._link.note_answer()
        if self._reservations.settled or (reply.introduce and self.url):
            self._link.news.set()
        return True

    def _compose(self, leaving: bool) -> Heartbeat:
        renewing = not self._link.in_touch or monotonic() - self._renewed_at >= HEARTBEAT_INTERVAL_S
        if renewing:
            self._renewed_at = monotonic()
        proxy, shipper = self._link.proxy, self._link.shipper
        me = self.url and Peer(id=proxy, url=self.url, token=self._leases.token, deployments=self._pools.deployments)
        placements, self._affinity.unsent = self._affinity.unsent, {}
        return Heartbeat(
            proxy=proxy,
            coordinator=self._link.coordinator,
            policy_version=self._link.policy.version if self._link.knows_policy else "",
            peers_version=self._peers.version,
            introduction=me if me and me != self._introduced else None,
            loads=self._pools.node_loads(),
            servers=self._pools.server_statuses(),
            demands=self._pools.demands(),
            placements=placements,
            renewed=list(self._reservations.open.values()) if renewing else [],
            settled=dict(islice(self._reservations.settled.items(), SETTLED_PER_HEARTBEAT_MAX)),
            handed_over=dict(self._reservations.handed_over),
            behind=len(self._reservations.settled) > SETTLED_PER_HEARTBEAT_MAX,
            leaving=leaving,
            machine=self._link.machine,
            clock_s=time.time(),
            clock_offset_s=fleet_clock.offset_s if fleet_clock.is_learned else None,
            shipper_stalled=shipper.has_stalled if shipper else None,
        )

    async def _apply(self, reply: HeartbeatReply) -> None:
        if reply.peers is not None:
            self._peers.update(reply.peers_version, reply.peers)
        self._interval_s = reply.interval_s
        self._peers.free_slots = reply.free_slots
        self._affinity.learn(reply.placements)
        for label, share in reply.shares.items():
            credential = self._pools.credential(label)
            claim = credential.claim
            credential.take_share(share)
            if credential.claim < claim:
                # The coordinator hands out what this proxy gave up only once it has heard so.
                self._link.news.set()
        self._pools.dispatch()
        if reply.policy is not None:
            await self._adopt(reply.policy)

    async def _adopt(self, policy: Policy) -> None:
        before = self._link.policy
        await self._link.adopt(policy)
        if policy.keyed != before.keyed or before.digests - policy.digests:
            self._leases.renew_token()
        self._link.news.set()

    def _go_alone(self) -> None:
        try:
            self._link.reread_policy()
        except FleetmeterError as failure:
            self.trouble = str(failure)
        if monotonic() - self._link.answered_at < SILENCE_MAX_S:
            return
        for credential in self._pools.credentials.values():
            credential.go_alone()
        self._pools.dispatch()
        if self.trouble and not self._complained:
            self._complained = True
            affected = "Calls under a budget wait, and then" if self._link.knows_policy else "All calls"
            log.warning("Cannot use the coordinator: %s. %s get 503 until that is mended.", self.trouble, affected)

    def _is_urgent(self) -> bool:
        """During a takeover, and while calls wait for a credential that other proxies use too."""
        if self._link.coordinator and not (self._link.in_touch or self._link.is_cut_off):
            return True
        credentials = self._pools.credentials
        return any(demand.waiting and credentials[label].is_shared for label, demand in self._pools.demands().items())
