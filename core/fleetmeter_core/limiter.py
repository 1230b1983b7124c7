"""Holds tenants and keys to their requests and tokens a minute, and their calls at once. Time is passed in.

The coordinator has one for the fleet. Each proxy has one for its own calls, which decides while the coordinator cannot.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf

from fleetmeter_core.minute_window import WINDOW_S, MinuteWindow
from fleetmeter_core.permits import Denial, Headroom, Permit
from fleetmeter_core.policy import Limits, Policy

# A reply is expected to be this long until its tenant or key has had one.
FIRST_OUTPUT_TOKENS = 256
# The part of the expected length that each new reply decides.
LATEST_OUTPUT_SHARE = 0.1
# Nobody can tell when a running call will end.
CONCURRENCY_WAIT_S = 1
# A whole minute's calls at once would take every slot from the other tenants. So they start at the pace that spreads
# them over this long, though never further apart than the gap, and the first seconds' worth start at once.
SPREAD_S, GAP_MAX_S, BURST_S = 30, 0.1, 3


@dataclass(slots=True)
class _Usage:
    """Of one tenant or key."""

    requests: MinuteWindow = field(default_factory=MinuteWindow)
    tokens: MinuteWindow = field(default_factory=MinuteWindow)
    running: int = 0
    usual_output_tokens: float | None = None
    # When the calls so far would all have started, had each kept to the pace.
    paced_until: float = 0

    def note_output(self, tokens: int) -> None:
        usual = tokens if self.usual_output_tokens is None else self.usual_output_tokens
        self.usual_output_tokens = usual + (tokens - usual) * LATEST_OUTPUT_SHARE


@dataclass(slots=True)
class Grant:
    permit: Permit
    began_at: float
    usages: list[_Usage]
    # As the windows have them: at first an estimate.
    tokens: int = 0
    delay_s: float = 0


class Limiter:
    def __init__(self) -> None:
        # Each is kept until a minute after its end.
        self.grants: dict[str, Grant] = {}
        self.running: set[str] = set()
        # The part of a subject's limits that is this limiter's to hand out.
        self.share_of: Callable[[str], float] = lambda subject: 1
        self._usages: dict[str, _Usage] = {}
        self._ends: deque[tuple[float, str]] = deque()

    def ask(self, permit: Permit, policy: Policy, now: float) -> Denial | None:
        """Count the call if it may go ahead."""
        subjects = list(self._subjects(permit, policy))
        denials = [denial for subject in subjects for denial in self._denials(*subject, permit.input_tokens, now)]
        if not denials:
            self.note(permit, policy, now)
            grant = self.grants[permit.id]
            grant.delay_s = max((self._delay_s(*subject, grant.tokens, now) for subject in subjects), default=0)
            return None
        denial = max(denials, key=lambda denial: denial.wait_s)
        denial.requests = self._least([(name, limits.rpm, usage.requests) for name, limits, usage in subjects], now)
        denial.tokens = self._least([(name, limits.tpm, usage.tokens) for name, limits, usage in subjects], now)
        return denial

    def note(self, permit: Permit, policy: Policy, now: float) -> None:
        """Count a call that was let in, or what is new about it. Reports of one call may come in any order."""
        grant = self.grants.get(permit.id)
        if grant is None:
            grant = self._grant(permit, policy, now)
        elif permit.counted and (not grant.permit.counted or _tokens(permit) > _tokens(grant.permit)):
            # Of a call's attempts, those that failed over have no tokens.
            grant.permit = permit
            self._count(grant, _tokens(permit), now)
            for usage in grant.usages if _tokens(permit) else ():
                usage.note_output(permit.output_tokens or 0)
        if permit.ended:
            self.set_running(permit.id, False, now)

    def set_running(self, permit_id: str, running: bool, now: float) -> None:
        if (grant := self.grants.get(permit_id)) is None or running == (permit_id in self.running):
            return
        for usage in grant.usages:
            usage.running += 1 if running else -1
        if running:
            self.running.add(permit_id)
        else:
            self.running.remove(permit_id)
            self._ends.append((now, permit_id))

    def requests(self, now: float) -> dict[str, int]:
        """Each subject's requests in the last minute."""
        return {name: used for name, usage in self._usages.items() if (used := usage.requests.used(now))}

    def forget_old(self, now: float) -> None:
        while self._ends and self._ends[0][0] + WINDOW_S <= now:
            if (permit_id := self._ends.popleft()[1]) not in self.running:
                self.grants.pop(permit_id, None)

    def _grant(self, permit: Permit, policy: Policy, now: float) -> Grant:
        usages = [usage for _, _, usage in self._subjects(permit, policy)]
        grant = self.grants[permit.id] = Grant(permit, now - permit.age_s, usages)
        self.set_running(permit.id, True, now)
        # The key's usage comes last, and says more about this call than its tenant's does.
        usual = usages[-1].usual_output_tokens if usages else None
        expected = min(FIRST_OUTPUT_TOKENS if usual is None else usual, permit.output_tokens or inf)
        tokens = _tokens(permit) if permit.counted else permit.input_tokens + round(expected)
        if permit.age_s < WINDOW_S:
            for usage in usages:
                usage.requests.add(1, grant.began_at, now)
            self._count(grant, tokens, now)
        grant.tokens = tokens
        return grant

    def _count(self, grant: Grant, tokens: int, now: float) -> None:
        for usage in grant.usages:
            usage.tokens.add(tokens - grant.tokens, grant.began_at, now)
        grant.tokens = tokens

    def _subjects(self, permit: Permit, policy: Policy) -> Iterator[tuple[str, Limits, _Usage]]:
        for name, limits in policy.limits_for(permit.tenant, permit.key_id):
            if limits.limits_rate:
                usage = self._usages.get(name) or self._usages.setdefault(name, _Usage())
                usage.tokens.limit = self._part(name, limits.tpm) if limits.tpm else inf
                yield name, limits, usage

    def _denials(self, name: str, limits: Limits, usage: _Usage, input_tokens: int, now: float) -> Iterator[Denial]:
        if limits.concurrency and usage.running >= self._part(name, limits.concurrency):
            yield Denial(subject=name, kind="concurrency", limit=limits.concurrency, wait_s=CONCURRENCY_WAIT_S)
        if limits.rpm and (wait_s := usage.requests.wait_s(self._part(name, limits.rpm) - 1, now)):
            yield Denial(subject=name, kind="rpm", limit=limits.rpm, wait_s=wait_s)
        if limits.tpm and (wait_s := usage.tokens.wait_s(max(usage.tokens.limit - max(input_tokens, 1), 0), now)):
            yield Denial(subject=name, kind="tpm", limit=limits.tpm, wait_s=wait_s)

    def _delay_s(self, name: str, limits: Limits, usage: _Usage, tokens: int, now: float) -> float:
        part_of_minute = max(1 / self._part(name, limits.rpm) if limits.rpm else 0, tokens / usage.tokens.limit)
        ahead_s = min(max(usage.paced_until - now, 0), SPREAD_S)
        usage.paced_until = now + ahead_s + min(part_of_minute * SPREAD_S, GAP_MAX_S)
        return max(ahead_s - BURST_S, 0)

    def _least(self, windows: list[tuple[str, int | None, MinuteWindow]], now: float) -> Headroom | None:
        rooms = (
            Headroom(limit, max(self._part(name, limit) - window.used(now), 0), window.wait_s(0, now))
            for name, limit, window in windows
            if limit
        )
        return min(rooms, key=lambda room: room.remaining, default=None)

    def _part(self, subject: str, limit: int) -> int:
        return max(round(limit * self.share_of(subject)), 1)


def _tokens(permit: Permit) -> int:
    return permit.input_tokens + (permit.output_tokens or 0)
