"""The background task that reports to the edge, and applies what the edge replies."""

import asyncio
import contextlib
import logging
import secrets
from itertools import islice
from time import monotonic

from fleetmeter_core.coordination import SILENCE_MAX_S, SYNC_INTERVAL_S, SYNC_PATH, Peer, Report, Steering
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.policy import Policy
from fleetmeter_producers.proxy.admission.client import NoAnswer
from fleetmeter_producers.proxy.admission.link import EdgeLink
from fleetmeter_producers.proxy.admission.peers import Peers, Placements
from fleetmeter_producers.proxy.admission.pools import Pools
from fleetmeter_producers.proxy.admission.reservations import Holds
from fleetmeter_producers.proxy.admission.slot_leases import Reservations

# News waits this long, so that a busy proxy sends one report for many calls.
GATHER_S = 0.01
# While calls wait for a credential that other proxies use too.
CONTENDED_INTERVAL_S = 0.1
SETTLED_PER_REPORT_MAX = 2000

log = logging.getLogger(__name__)


class Reporter:
    def __init__(
        self, link: EdgeLink, pools: Pools, holds: Holds, peers: Peers, placements: Placements, slots: Reservations
    ) -> None:
        self._link, self._pools, self._holds = link, pools, holds
        self._peers, self._placements, self._reservations = peers, placements, slots
        # Where peers reach this proxy, once it listens.
        self.url: str | None = None
        self.trouble: str | None = None
        self._id = secrets.token_hex(8)
        self._edge: str | None = None
        self._introduced: Peer | None = None
        self._renewed_at = 0.0
        self._answered_at = monotonic()
        self._complained = False

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CONTENDED_INTERVAL_S if self._is_contended() else SYNC_INTERVAL_S):
                    await self._link.news.wait()
                await asyncio.sleep(GATHER_S if self._link.in_touch else CONTENDED_INTERVAL_S)
            try:
                await self.report()
            except Exception:
                # If this loop ended, revoked keys would stay in force with nobody the wiser.
                log.exception("A report to the edge failed.")

    async def report(self, *, leaving: bool = False) -> None:
        self._link.news.clear()
        try:
            self._link.in_touch = self._link.find() is not None and await self._exchange(leaving)
            self.trouble = None
        except (NoAnswer, FleetmeterError) as failure:
            self._link.in_touch = False
            self.trouble = str(failure)
        if not self._link.in_touch:
            self._go_alone()
        elif self._complained:
            self._complained = False
            log.warning("The edge is back.")

    async def _exchange(self, leaving: bool) -> bool:
        report = self._compose(leaving)
        try:
            steering = await self._link.post(SYNC_PATH, report, Steering, timeout_s=1 if leaving else SILENCE_MAX_S / 2)
        except NoAnswer as failure:
            if failure.status in (401, 403):
                self._link.shut_out()
            elif failure.status == 400:
                # One call that the edge cannot read must not block all later reports. The ledger will bring its cost.
                self._holds.settled |= dict.fromkeys(report.settled)
            raise
        for hold_id in report.settled:
            self._holds.settled.pop(hold_id, None)
        self._introduced = None if steering.introduce else report.introduction or self._introduced
        await self._apply(steering)
        self._answered_at = monotonic()
        if self._holds.settled or (steering.introduce and self.url):
            self._link.news.set()
        return True

    def _compose(self, leaving: bool) -> Report:
        renewing = monotonic() - self._renewed_at >= SYNC_INTERVAL_S
        if renewing:
            self._renewed_at = monotonic()
        me = self.url and Peer(id=self._id, url=self.url, token=self._reservations.token, offers=self._pools.offers)
        placements, self._placements.unreported = self._placements.unreported, {}
        return Report(
            proxy=self._id,
            edge=self._edge,
            policy_version=self._link.policy.version if self._link.knows_policy else "",
            peers_version=self._peers.version,
            introduction=me if me and me != self._introduced else None,
            loads=self._pools.node_loads(),
            demands=self._pools.demands(),
            placements=placements,
            renewed=list(self._holds.open.values()) if renewing else [],
            settled=dict(islice(self._holds.settled.items(), SETTLED_PER_REPORT_MAX)),
            leaving=leaving,
        )

    async def _apply(self, steering: Steering) -> None:
        self._edge = steering.edge
        if steering.peers is not None:
            self._peers.update(steering.peers_version, steering.peers)
        self._peers.free_slots = steering.free_slots
        self._placements.learn(steering.placements)
        for label, share in steering.shares.items():
            credential = self._pools.credential(label)
            claim = credential.claim
            credential.steer(share)
            if credential.claim < claim:
                # The edge hands out what this proxy gave up only once it has heard so.
                self._link.news.set()
        self._pools.dispatch()
        if steering.policy is not None:
            await self._adopt(steering.policy)

    async def _adopt(self, policy: Policy) -> None:
        before = self._link.policy
        await self._link.adopt(policy)
        if policy.keyed != before.keyed or before.holders_by_digest.keys() - policy.holders_by_digest.keys():
            self._reservations.renew_token()
        self._link.news.set()

    def _go_alone(self) -> None:
        try:
            self._link.reread_policy()
        except FleetmeterError as failure:
            self.trouble = str(failure)
        if monotonic() - self._answered_at < SILENCE_MAX_S:
            return
        for credential in self._pools.credentials.values():
            credential.go_alone()
        self._pools.dispatch()
        if self.trouble and not self._complained:
            self._complained = True
            affected = "Calls under a budget" if self._link.knows_policy else "All calls"
            log.warning("Cannot use the edge: %s. %s get 503 until that is mended.", self.trouble, affected)

    def _is_contended(self) -> bool:
        credentials = self._pools.credentials
        return any(demand.waiting and credentials[label].is_shared for label, demand in self._pools.demands().items())
