"""Gets each call of a limited tenant or key its permit, or its 429."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable
from datetime import timedelta
from math import ceil
from time import monotonic

from msgspec.structs import replace

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.coordination import HEARTBEAT_INTERVAL_S
from fleetmeter_core.events.traffic import Call
from fleetmeter_core.minute_window import WINDOW_S
from fleetmeter_core.permits import PERMITS_PATH, Denial, Permit, PermitReply
from fleetmeter_core.policy import Policy
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission.client import NoAnswer
from fleetmeter_producers.proxy.admission.link import CoordinatorLink
from fleetmeter_producers.proxy.admission.permit_book import PermitBook

ANSWER_TIMEOUT_S = 1
# A client's next call may reach the coordinator before word that its last one ended on another proxy.
SECOND_ASK_AFTER_S = 0.05

_WORDS = {"rpm": "requests a minute", "tpm": "tokens a minute", "concurrency": "calls at once"}

log = logging.getLogger(__name__)


class RateLimits:
    """One exchange with the coordinator is under way at a time, and takes all that came since the last."""

    def __init__(self, link: CoordinatorLink) -> None:
        self.book = PermitBook()
        self._link = link
        self._asking: list[tuple[Permit, asyncio.Future[Denial | None]]] = []
        self._news = asyncio.Event()
        # By tenant and key: who is out of requests, until when, and under which policy. A flood then asks nobody.
        self._exhausted: dict[tuple[str, str | None], tuple[Denial, float, Policy]] = {}

    async def take(self, permit: Permit) -> None:
        """Return if the call may go ahead. It must then be ended, whatever becomes of it."""
        policy, caller = self._link.policy, (permit.tenant, permit.key_id)
        _check_size(permit, policy)
        if known := self._exhausted.get(caller):
            denial, denied_at, denied_under = known
            if (since_s := monotonic() - denied_at) < denial.wait_s and denied_under is policy:
                raise _refusal(denial, since_s)
            del self._exhausted[caller]
        found = await self._ask(permit)
        if found and found.kind == "concurrency" and not self.book.alone:
            await asyncio.sleep(SECOND_ASK_AFTER_S)
            found = await self._ask(permit)
        if found:
            if found.kind == "rpm" and not self.book.alone:
                self._exhausted[caller] = found, monotonic(), policy
            raise _refusal(found)
        if delay_s := self.book.limiter.grants[permit.id].delay_s:
            await self._holding(permit, asyncio.sleep(delay_s))

    def count(self, permit: Permit, call: Call) -> None:
        self._update(_counted(permit, call))

    def count_for_peer(self, permit: Permit, call: Call) -> None:
        if call.sent_at is not None:
            took_s = min((call.ended_at - call.sent_at).total_seconds(), WINDOW_S / 2)
            self.book.report_for_peer(replace(_counted(permit, call), ended=call.outcome == "ok", age_s=took_s))
            self._tell()

    def end(self, permit: Permit, *, sent: bool) -> None:
        """A call that was sent nowhere counts as a request, and has no tokens."""
        unused = {} if sent else {"counted": True, "input_tokens": 0, "output_tokens": 0}
        self._update(replace(permit, ended=True, **unused))

    async def run(self) -> None:
        due_at = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due_at - monotonic()):
                    await self._news.wait()
            self._news.clear()
            if is_due := monotonic() >= due_at:
                due_at = monotonic() + HEARTBEAT_INTERVAL_S
            if self._asking or self.book.has_news or self._link.policy.rate_limited_tenants:
                await self.exchange(with_running=is_due)

    async def exchange(self, *, with_running: bool = True) -> None:
        asking, self._asking = self._asking, []
        request = self.book.compose([permit for permit, _ in asking], monotonic(), with_running=with_running)
        reply = None
        try:
            reply = await self._link.post(PERMITS_PATH, request, PermitReply, timeout_s=ANSWER_TIMEOUT_S)
        except NoAnswer:
            # The heartbeats log that the coordinator is away.
            pass
        except Exception:
            log.exception("The proxy failed to ask the coordinator about rate limits.")
        denials = self.book.apply(request, reply, self._link.policy, monotonic())
        for permit, answer in asking:
            if answer.cancelled():
                self.end(permit, sent=False)
            else:
                answer.set_result(denials.get(permit.id))
        if self.book.alone:
            self._decide_waiting()
        if reply and self.book.has_news:
            self._news.set()

    async def _ask(self, permit: Permit) -> Denial | None:
        if self.book.alone:
            return self.book.decide(permit, self._link.policy, monotonic())
        answer: asyncio.Future[Denial | None] = asyncio.get_running_loop().create_future()
        self._asking.append((permit, answer))
        self._news.set()
        return await self._holding(permit, answer)

    async def _holding[Result](self, permit: Permit, wait: Awaitable[Result]) -> Result:
        """A client that hangs up during the wait gives up its permit."""
        try:
            return await wait
        except asyncio.CancelledError:
            self.end(permit, sent=False)
            raise

    def _decide_waiting(self) -> None:
        asking, self._asking = self._asking, []
        for permit, answer in asking:
            if not answer.cancelled():
                answer.set_result(self.book.decide(permit, self._link.policy, monotonic()))

    def _update(self, permit: Permit) -> None:
        self.book.update(permit, self._link.policy, monotonic())
        self._tell()

    def _tell(self) -> None:
        # A coordinator that is away is tried by the clock, and not for every call.
        if not self.book.alone:
            self._news.set()


def _counted(permit: Permit, call: Call) -> Permit:
    return replace(permit, counted=True, input_tokens=call.input_tokens or 0, output_tokens=call.output_tokens or 0)


def _check_size(permit: Permit, policy: Policy) -> None:
    for subject, limits in policy.limits_for(permit.tenant, permit.key_id):
        if limits.tpm and permit.input_tokens > limits.tpm:
            message = (
                f"Request too large: {subject} may use {limits.tpm:,} tokens a minute, and this prompt has about "
                f"{permit.input_tokens:,}. Shorten it, or ask for a higher limit."
            )
            headers = {"x-should-retry": "false", "x-ratelimit-limit-tokens": str(limits.tpm)}
            raise Refusal(429, "prompt_over_limit", message, headers=headers)


def _refusal(denial: Denial, since_s: float = 0) -> Refusal:
    """With the headers of both OpenAI and Anthropic, since tools that read them do not go by the route."""
    wait_s, now = denial.wait_s - since_s, fleet_clock.now()
    headers = {"retry-after-ms": str(ceil(wait_s * 1000))}
    for name, room in (("requests", denial.requests), ("tokens", denial.tokens)):
        if room is not None:
            reset_s = ceil(max(room.reset_s - since_s, 0))
            headers |= {
                f"x-ratelimit-limit-{name}": str(room.limit),
                f"x-ratelimit-remaining-{name}": str(room.remaining),
                f"x-ratelimit-reset-{name}": f"{reset_s}s",
                f"anthropic-ratelimit-{name}-limit": str(room.limit),
                f"anthropic-ratelimit-{name}-remaining": str(room.remaining),
                f"anthropic-ratelimit-{name}-reset": f"{now + timedelta(seconds=reset_s):%Y-%m-%dT%H:%M:%SZ}",
            }
    message = (
        f"{denial.subject} is at its limit of {denial.limit:,} {_WORDS[denial.kind]}. Try again in {ceil(wait_s)} s."
    )
    return Refusal(429, "rate_limit_exceeded", message, retry_after_s=ceil(wait_s), headers=headers)
