"""The app on a port."""

import asyncio
import socket
import sys
import threading
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from fleetmeter_core.errors import FleetmeterError

# Longer than the proxies keep an idle connection to the edge.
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


def serve(app: FastAPI, listener: socket.socket, stop: threading.Event, on_ready: Callable[[], None]) -> None:
    """Until SIGINT or SIGTERM, or until `stop` is set, as a signal does that comes before uvicorn listens for it."""
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_WAIT_S,
    )
    sys.setswitchinterval(_TURN_S)
    app.state.listening_at = listener.getsockname()[:2]
    _Server(config, stop, on_ready).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: threading.Event, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._stop = stop
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self._on_ready()

    async def main_loop(self) -> None:
        # Uvicorn's own wakes ten times a second, which is much of what an idle API costs. Tick 0 renews the date.
        while not (await self.on_tick(0) or self._stop.is_set()):
            await asyncio.sleep(_TICK_S)
