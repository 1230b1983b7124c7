"""The coordinator's side of rate limits. It stores nothing: a new one learns the last minute from the proxies."""

from dataclasses import dataclass, field

from fleetmeter_core.coordination import HEARTBEAT_INTERVAL_S, SILENCE_MAX_S
from fleetmeter_core.limiter import Limiter
from fleetmeter_core.permits import PermitReply, PermitRequest
from fleetmeter_core.policy import Policy

# Time for every live proxy to find a new coordinator, and to report its calls.
REPORTS_DUE_S = 3 * HEARTBEAT_INTERVAL_S


@dataclass
class _Reporter:
    heard_at: float
    # The ids of its calls that may still be running.
    running: set[str] = field(default_factory=set)


class FleetLimiter:
    def __init__(self) -> None:
        self._limiter = Limiter()
        self._proxies: dict[str, _Reporter] = {}
        self._decides_from = 0.0

    def answer(self, request: PermitRequest, policy: Policy, now: float) -> PermitReply:
        limiter = self._limiter
        self._forget_silent(now)
        limiter.forget_old(now)
        report_all = request.proxy not in self._proxies
        if request.proxies and not self._proxies:
            self._decides_from = now + REPORTS_DUE_S
        proxy = self._proxies.setdefault(request.proxy, _Reporter(now))
        proxy.heard_at = now
        for permit in request.reported:
            limiter.note(permit, policy, now)
        proxy.running.update(permit.id for permit in request.reported)
        if request.running is not None:
            self._set_running(proxy, set(request.running), now)
        if now < self._decides_from:
            return PermitReply(report_all=report_all)
        denials = {permit.id: denial for permit in request.asked if (denial := limiter.ask(permit, policy, now))}
        granted = [limiter.grants[permit.id] for permit in request.asked if permit.id not in denials]
        proxy.running.update(grant.permit.id for grant in granted)
        return PermitReply(
            report_all=report_all,
            decided=True,
            proxies=len(self._proxies),
            denials=denials,
            delays_s={grant.permit.id: grant.delay_s for grant in granted if grant.delay_s},
            requests=None if request.running is None else limiter.requests(now),
        )

    def _forget_silent(self, now: float) -> None:
        """A killed proxy's calls have ended, and must not keep their tenant's places."""
        for name in [name for name, proxy in self._proxies.items() if now - proxy.heard_at > SILENCE_MAX_S]:
            self._set_running(self._proxies.pop(name), set(), now)

    def _set_running(self, proxy: _Reporter, running: set[str], now: float) -> None:
        for permit_id in proxy.running | running:
            self._limiter.set_running(permit_id, permit_id in running, now)
        proxy.running = running
