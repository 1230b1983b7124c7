"""The app on a port."""

import asyncio
import itertools
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import cast

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.memory import RELEASE_INTERVAL_S, release_free_memory

HEAD_BYTES_MAX = 64 * 2**10

_HEAD_REFUSAL = b'{"detail":"The address and headers are over %d KiB."}' % (HEAD_BYTES_MAX // 2**10)
# Longer than the proxies keep an idle connection to the coordinator.
_KEEP_ALIVE_S = 75
_SHUTDOWN_WAIT_S = 5
_TICK_S = 0.5
# How long a report may keep Python from each step of a budget check. The default is 5 ms.
_TURN_S = 0.0002


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=1_024)
    except (OSError, UnicodeError) as error:
        # The message of a failed bind repeats the address.
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise FleetmeterError(f"The API cannot listen on {host}:{port}: {cause}.") from error


def serve(
    app: FastAPI,
    listener: socket.socket,
    stop: threading.Event,
    on_ready: Callable[[], None],
    tls: ssl.SSLContext | None = None,
) -> None:
    """Until SIGINT or SIGTERM, or until `stop` is set, as a signal does that comes before uvicorn listens for it."""
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=_Connection,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_WAIT_S,
    )
    sys.setswitchinterval(_TURN_S)
    # Processes on the data folder call the coordinator on loopback, which a certificate seldom names. With TLS they
    # get a plain port there.
    plain = listen("127.0.0.1", 0) if tls else listener
    app.state.listening_at = plain.getsockname()[:2]
    _Server(config, stop, on_ready, (listener, tls) if tls else None).run([plain])


class _Connection(HttpToolsProtocol):
    """Uvicorn's own gathers headers without end, before any key is checked."""

    # How much more may come before a head ends or a body goes on.
    _room_bytes = HEAD_BYTES_MAX

    def data_received(self, data: bytes | memoryview) -> None:
        while data and not self.transport.is_closing():
            part, data = data[: self._room_bytes], data[self._room_bytes :]
            self._room_bytes -= len(part)
            super().data_received(part)
            if not self._room_bytes:
                self.transport.write(
                    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
                    b"content-length: %d\r\nconnection: close\r\n\r\n%b" % (len(_HEAD_REFUSAL), _HEAD_REFUSAL)
                )
                self.transport.close()

    def on_headers_complete(self) -> None:
        self._room_bytes = HEAD_BYTES_MAX
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room_bytes = HEAD_BYTES_MAX
        super().on_body(body)


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        stop: threading.Event,
        on_ready: Callable[[], None],
        secured: tuple[socket.socket, ssl.SSLContext] | None,
    ) -> None:
        super().__init__(config)
        self._secured = secured
        self._stop = stop
        self._on_ready = on_ready

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn would turn a failure to start, such as a full disk, into a traceback in its log.
        app = cast(FastAPI, self.config.app)
        async with app.router.lifespan_context(app):
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._secured:
            # Uvicorn has one TLS setting for all its sockets.
            listener, tls = self._secured
            connection = partial(_Connection, self.config, self.server_state, self.lifespan.state)
            loop = asyncio.get_running_loop()
            self.servers.append(
                await loop.create_server(connection, sock=listener, ssl=tls, backlog=self.config.backlog)
            )
        if self.started:
            self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # A standby need not wait for the last requests to end.
        await cast(FastAPI, self.config.app).state.coordinator.resign()
        await super().shutdown(sockets)

    async def main_loop(self) -> None:
        # Uvicorn's own wakes ten times a second, which is much of what an idle API costs. Tick 0 renews the date.
        for tick in itertools.count(1):
            if await self.on_tick(0) or self._stop.is_set():
                return
            await asyncio.sleep(_TICK_S)
            if tick % (RELEASE_INTERVAL_S / _TICK_S) == 0:
                await asyncio.to_thread(release_free_memory)
