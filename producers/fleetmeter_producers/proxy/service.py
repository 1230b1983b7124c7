"""The proxy's life: its parts put together, started and stopped."""

import asyncio
import contextlib
import logging
import os
from time import monotonic
from typing import Self

from fleetmeter_core.coordination import url_at
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission import Admission
from fleetmeter_producers.proxy.call import Books
from fleetmeter_producers.proxy.gateway import Gateway
from fleetmeter_producers.proxy.http.memory import RequestMemory
from fleetmeter_producers.proxy.http.server import HttpServer
from fleetmeter_producers.proxy.metrics import Gauges, Metrics
from fleetmeter_producers.proxy.prompts import Fingerprints
from fleetmeter_producers.proxy.recorder import Recorder
from fleetmeter_producers.proxy.upstreams import Upstreams
from fleetmeter_transport.tls import certificate_of

HEARTBEAT_S = 1
DRAIN_POLL_S = 0.02
FLUSH_S = 10
# Whoever asked /readyz this recently is taken for a load balancer that needs time to notice a stop.
WATCHED_WITHIN_S = 60

log = logging.getLogger(__name__)


class Proxy:
    """Serves inside `async with Proxy(settings) as proxy`, at `proxy.url`. Leaving the block loses no call."""

    def __init__(self, settings: Settings) -> None:
        self.url = ""
        # The settings in force. A reload replaces them whole, so any thread may read them.
        self.settings = settings
        # Set this to cut a drain short.
        self.hurry = asyncio.Event()
        self._failed = False
        self._closing = asyncio.Event()

    async def __aenter__(self) -> Self:
        settings = self.settings
        self._certificate = certificate_of(settings.proxy)
        async with contextlib.AsyncExitStack() as stack:
            self.admission = Admission(settings)
            self.upstreams = Upstreams(settings, self.admission.serve)
            self.recorder = Recorder(settings)
            stack.callback(self.recorder.close)
            await self.admission.start()
            stack.push_async_callback(lambda: self.admission.close(leaving=not self._failed))
            metrics = Metrics(Gauges(self.admission.loads, self.upstreams, settings.spool_dir))
            self._fingerprints = Fingerprints(settings.data_dir)
            books = Books(settings.node, self.recorder, metrics, self._fingerprints)
            self._gateway = Gateway(settings.proxy, self.admission, self.upstreams, books)
            self._http = HttpServer(
                self._gateway.handle,
                lambda headers: self.admission.identify(headers).tenant,
                RequestMemory(settings.proxy),
            )
            await self._listen()
            self._heart = asyncio.create_task(self._beat())
            stack.push_async_callback(self._stop)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._failed = kind is not None
        await self._stack.aclose()

    async def reload(self, settings: Settings) -> None:
        """Apply new settings to the calls that wait and to new ones. If this raises, nothing has changed."""
        certificate, servers = certificate_of(settings.proxy), self.upstreams.prepare(settings)
        # A new server gets calls only once its models and slots are known.
        await self.upstreams.ask([server for server in servers.values() if server.up is None])
        if self._certificate and certificate:
            self._certificate.renew(certificate)
        self.settings = settings
        self._gateway.settings = self._http.memory.settings = settings.proxy
        self.admission.reconfigure(settings)
        self.upstreams.adopt(servers)

    async def _listen(self) -> None:
        host, port = self.settings.proxy.host, self.settings.proxy.port
        try:
            port = await self._http.listen(host, port, self._certificate.context if self._certificate else None)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise FleetmeterError(f"The proxy cannot listen on {host}:{port}: {cause}.") from error
        self.admission.listening_on(port)
        self.url = url_at(host, port, self.settings.proxy.scheme)

    async def _beat(self) -> None:
        while not self._closing.is_set():
            self.upstreams.tend()
            self.admission.peers.close_idle()
            self._http.close_idle()
            self._fingerprints.forget_old(monotonic())
            await self.recorder.beat()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), HEARTBEAT_S)

    async def _stop(self) -> None:
        await self._drain()
        await self._http.close(0 if self.hurry.is_set() else min(self.settings.proxy.shutdown_grace_s, FLUSH_S))
        self._closing.set()
        await self._heart
        self.upstreams.close()

    async def _drain(self) -> None:
        """The port stays open meanwhile, so that /readyz can say why, and a peer can claim a slot that it was given."""
        gateway, leases, settings, began = self._gateway, self.admission.leases, self.settings.proxy, monotonic()
        gateway.draining = leases.draining = self._http.closing = True
        is_watched = gateway.watched_at is not None and began - gateway.watched_at < WATCHED_WITHIN_S
        if gateway.requests and settings.shutdown_grace_s:
            log.info(
                "Stopping once the calls in flight have ended (%d). Ctrl-C again cuts them short.", gateway.requests
            )
        while monotonic() - began < settings.shutdown_grace_s and not self.hurry.is_set():
            gateway.closed = not is_watched or monotonic() - began >= settings.shutdown_notice_s
            if gateway.closed and not (gateway.requests or leases.unclaimed):
                return
            await asyncio.sleep(DRAIN_POLL_S)
