"""The way to the coordinator, and the last policy that came from it."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections import deque
from time import monotonic

from fleetmeter_core.clock import Pulse
from fleetmeter_core.coordination import TAKEOVER_WAIT_S
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.policy import Policy
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission.client import JsonClient, NoAnswer
from fleetmeter_transport.coordinator_files import Access, access_file, policy_file

log = logging.getLogger(__name__)


class CoordinatorLink:
    def __init__(self, settings: Settings, client: JsonClient) -> None:
        self.machine, self.data_dir = settings.node, settings.data_dir
        # The pulse of this process's shipper, if it has one, which heartbeats report on.
        self.shipper: Pulse | None = None
        self._client = client
        self._policy_file = policy_file(settings.data_dir)
        self._access_file = access_file(settings.data_dir)
        coordinator = settings.coordinator
        urls = [coordinator.url] if isinstance(coordinator.url, str) else coordinator.url or []
        key = os.environ.get(coordinator.key_env, "").strip()
        # The APIs that the settings name. The first is the one in use.
        self.named = deque(Access(url.rstrip("/"), key) for url in urls)
        self.address = " or ".join(urls)
        stored = self._policy_file.read()
        self.policy = stored or Policy()
        # A proxy that was told of a coordinator and has never heard from it cannot know who has a key or a budget.
        self.knows_policy = stored is not None or not self.named
        # This process's id, and that of the coordinator that last answered its heartbeat, with when.
        self.proxy = secrets.token_hex(8)
        self.coordinator: str | None = None
        self.answered_at = monotonic()
        self._in_touch = asyncio.Event()
        self._waits: set[asyncio.Timeout] = set()
        # Set when the coordinator should hear from this proxy before the next heartbeat is due.
        self.news = asyncio.Event()

    @property
    def in_touch(self) -> bool:
        """Whether the last heartbeat was answered."""
        return self._in_touch.is_set()

    @property
    def is_cut_off(self) -> bool:
        """Whether no coordinator has answered for longer than a takeover lasts."""
        return not self.in_touch and monotonic() - self.answered_at >= TAKEOVER_WAIT_S

    def check_usable(self) -> None:
        """Raise if calls are being refused for want of a coordinator."""
        if self.policy.budgets_by_tenant and self.is_cut_off:
            raise Refusal(503, "edge_unavailable", "Calls under a budget are refused, since no coordinator answers.")

    def note_answer(self) -> None:
        self.answered_at = monotonic()
        self._in_touch.set()

    def note_silence(self) -> None:
        """Turn to the next API, and stop waiting for this one, which may be frozen."""
        self._in_touch.clear()
        self.named.rotate(-1)
        while self._waits:
            if not (wait := self._waits.pop()).expired():
                wait.reschedule(0)

    async def wait_for_touch(self, deadline: float) -> bool:
        """Wait through a takeover, and say whether there is a coordinator."""
        if not self.in_touch:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(deadline, self.answered_at + TAKEOVER_WAIT_S) - monotonic()):
                    await self._in_touch.wait()
        return self.in_touch

    def find(self) -> Access | None:
        """The coordinator to talk to, if there is one. One in this data folder may come and go."""
        try:
            return self.named[0] if self.named else self._access_file.read()
        except FleetmeterError as error:
            raise NoAnswer(str(error)) from error

    async def post[Reply](self, path: str, message: object, reply: type[Reply], *, timeout_s: float) -> Reply:
        if (access := self.find()) is None:
            raise NoAnswer("none is running; start `fleetmeter api`, or set [edge] url")
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    return await self._client.post(access.url + path, access.token, message, reply, timeout_s=timeout_s)
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            raise NoAnswer("it stopped answering heartbeats") from None

    async def adopt(self, policy: Policy) -> None:
        self._use(policy)
        # A coordinator that shares the data folder keeps the file itself.
        if self.named:
            try:
                await asyncio.to_thread(self._policy_file.write, policy)
            except OSError as error:
                log.error("Cannot keep the policy in %s: %s", self._policy_file.path, error.strerror)

    def shut_out(self) -> None:
        """The coordinator is up and refuses this node's key, so revocations would never get here."""
        if self.named:
            self.knows_policy = False

    def reread_policy(self) -> None:
        """With no coordinator running, commands on this data folder still reach the proxy through the file."""
        if not self.named and (stored := self._policy_file.read()) is not None:
            self._use(stored)

    def _use(self, policy: Policy) -> None:
        if self.policy.keyed and not policy.keyed:
            raise FleetmeterError(
                "the ledger has no keys, though it had before, so it must be another one. The last keys stay in force. "
                f"To go without, delete {self._policy_file.path} and restart the proxy"
            )
        self.policy = policy
        self.knows_policy = True
