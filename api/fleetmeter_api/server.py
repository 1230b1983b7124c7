"""The app on a port."""

import os
import socket
import threading

import uvicorn
from fastapi import FastAPI

from fleetmeter_core.errors import FleetmeterError

# Longer than the proxies keep an idle connection to the edge.
_KEEP_ALIVE_S = 75
_SHUTDOWN_WAIT_S = 5


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=1_024)
    except (OSError, UnicodeError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and (error.errno or 0) > 0 else error
        raise FleetmeterError(f"The API cannot listen on {host}:{port}: {cause}.") from error


def serve(app: FastAPI, listener: socket.socket, stop: threading.Event) -> None:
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
    app.state.listening_at = listener.getsockname()[:2]
    server = uvicorn.Server(config)

    def pass_on_the_stop() -> None:
        stop.wait()
        server.should_exit = True

    threading.Thread(target=pass_on_the_stop, name="api-stop", daemon=True).start()
    server.run([listener])
