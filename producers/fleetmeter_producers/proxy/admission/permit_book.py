"""A proxy's permits, with no I/O: what it has yet to tell the coordinator, and what it decides when there is none."""

import secrets
from itertools import islice

from msgspec.structs import replace

from fleetmeter_core.events.fields import DURATION_MAX
from fleetmeter_core.limiter import Grant, Limiter
from fleetmeter_core.permits import Denial, Permit, PermitReply, PermitRequest
from fleetmeter_core.policy import Policy

REPORTS_PER_REQUEST_MAX = 5000


class PermitBook:
    def __init__(self) -> None:
        # True from an exchange that decided nothing until one that does.
        self.alone = False
        self.limiter = Limiter()
        self.limiter.share_of = self._share_of
        self._id = secrets.token_hex(8)
        self._proxies = 0
        self._unanswered = False
        # The part of each subject's recent requests that came through this proxy.
        self._traffic_shares: dict[str, float] = {}
        # Ids, as an ordered set.
        self._unsent: dict[str, None] = {}
        self._for_peers: list[Permit] = []

    @property
    def has_news(self) -> bool:
        return bool(self._unsent or self._for_peers)

    def decide(self, permit: Permit, policy: Policy, now: float) -> Denial | None:
        """Without the coordinator."""
        if (denial := self.limiter.ask(permit, policy, now)) is None:
            self._unsent[permit.id] = None
        return denial

    def update(self, permit: Permit, policy: Policy, now: float) -> None:
        if permit.id in self.limiter.grants:
            self.limiter.note(permit, policy, now)
            self._unsent[permit.id] = None

    def report_for_peer(self, permit: Permit) -> None:
        """The tokens of a forwarded call. If this is lost, the estimate of the proxy that let it in stands."""
        self._for_peers.append(permit)

    def compose(self, asked: list[Permit], now: float, *, with_running: bool) -> PermitRequest:
        self.limiter.forget_old(now)
        ids = list(islice(self._unsent, REPORTS_PER_REQUEST_MAX))
        for permit_id in ids:
            del self._unsent[permit_id]
        reported, self._for_peers = self._for_peers, []
        reported += [self._report(grant, now) for grant in filter(None, map(self.limiter.grants.get, ids))]
        running = list(self.limiter.running) if with_running else None
        return PermitRequest(proxy=self._id, proxies=self._proxies, reported=reported, asked=asked, running=running)

    def apply(self, request: PermitRequest, reply: PermitReply | None, policy: Policy, now: float) -> dict[str, Denial]:
        """Return the denials among the calls that were asked for. A `reply` of None means that none came."""
        if reply is None:
            self._unsent = {}
        elif reply.report_all or self._unanswered:
            self._unsent = dict.fromkeys(self.limiter.grants)
        self._unanswered = reply is None
        self.alone = reply is None or not reply.decided
        if reply is None or self.alone:
            return {permit.id: denial for permit in request.asked if (denial := self.decide(permit, policy, now))}
        self._proxies = reply.proxies
        if reply.requests is not None:
            own = self.limiter.requests(now)
            self._traffic_shares = {name: min(own.get(name, 0) / all_, 1) for name, all_ in reply.requests.items()}
        for permit in request.asked:
            if permit.id not in reply.denials:
                self.limiter.note(permit, policy, now)
                self.limiter.grants[permit.id].delay_s = reply.delays_s.get(permit.id, 0)
        return reply.denials

    def _report(self, grant: Grant, now: float) -> Permit:
        age_s = min(now - grant.began_at, DURATION_MAX.total_seconds())
        return replace(grant.permit, age_s=age_s, ended=grant.permit.id not in self.limiter.running)

    def _share_of(self, subject: str) -> float:
        """An equal part alone would turn away a tenant that is within its limit and uses only this proxy."""
        return max(1 / max(self._proxies, 1), self._traffic_shares.get(subject, 0)) if self.alone else 1
