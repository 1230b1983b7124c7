"""The proxy's life: its parts put together, started and stopped."""

import asyncio
import contextlib
import os
from typing import Self

from fleetmeter_core.coordination import url_at
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.settings import Settings
from fleetmeter_producers.proxy.admission import Admission
from fleetmeter_producers.proxy.call import Books
from fleetmeter_producers.proxy.gateway import Gateway
from fleetmeter_producers.proxy.http.server import HttpServer
from fleetmeter_producers.proxy.metrics import Gauges, Metrics
from fleetmeter_producers.proxy.prompts import Fingerprints
from fleetmeter_producers.proxy.recorder import Recorder
from fleetmeter_producers.proxy.upstreams import Upstreams

HEARTBEAT_S = 1


class Proxy:
    """Serves inside `async with Proxy(settings) as proxy`, at `proxy.url`. Leaving the block loses no call."""

    def __init__(self, settings: Settings) -> None:
        self.url = ""
        self._settings = settings
        self._closing = asyncio.Event()

    async def __aenter__(self) -> Self:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            self.admission = Admission(settings)
            self.upstreams = Upstreams(settings, self.admission.deployment)
            self.recorder = Recorder(settings)
            stack.callback(self.recorder.close)
            await self.admission.start()
            stack.push_async_callback(self.admission.close)
            metrics = Metrics(Gauges(self.admission.loads, self.upstreams, settings.spool_dir))
            books = Books(settings.node, self.recorder, metrics, Fingerprints(settings.data_dir))
            self._gateway = Gateway(self.admission, self.upstreams, books)
            self._http = HttpServer(self._gateway.handle, self.admission.identify, settings.proxy.request_bytes_max)
            await self._listen()
            self._heart = asyncio.create_task(self._beat())
            stack.push_async_callback(self._stop)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def _listen(self) -> None:
        host, port = self._settings.proxy.host, self._settings.proxy.port
        try:
            port = await self._http.listen(host, port)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise FleetmeterError(f"The proxy cannot listen on {host}:{port}: {cause}.") from error
        self.admission.listening_on(port)
        self.url = url_at(host, port)

    async def _beat(self) -> None:
        while not self._closing.is_set():
            for server in self.upstreams.servers.values():
                server.tend()
            for peer in self._gateway.peers.values():
                peer.close_idle()
            self._http.close_idle()
            await self.recorder.beat()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), HEARTBEAT_S)

    async def _stop(self) -> None:
        await self._http.close(self._settings.proxy.shutdown_grace_s)
        self._closing.set()
        await self._heart
        for server in self.upstreams.servers.values():
            server.close()
        for peer in self._gateway.peers.values():
            peer.close_idle(0)
