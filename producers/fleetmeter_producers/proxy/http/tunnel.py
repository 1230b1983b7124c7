"""The way out through the forward proxy that HTTPS_PROXY names."""

import asyncio
import base64
from urllib import request
from urllib.parse import unquote, urlsplit

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_producers.proxy.http import HEAD_BYTES_MAX


class Tunnel:
    def __init__(self, proxy_url: str, host: str, port: int) -> None:
        try:
            proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
            self._address = proxy.hostname or "", proxy.port or 80
        except ValueError:
            proxy = urlsplit("")
        if proxy.scheme != "http" or not proxy.hostname:
            # The value is not quoted, since it may hold a password.
            raise FleetmeterError("HTTPS_PROXY must be like http://HOST:PORT or http://USER:PASSWORD@HOST:PORT.")
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._request = f"CONNECT {authority} HTTP/1.1\r\nhost: {authority}\r\n".encode()
        if proxy.username:
            login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
            self._request += b"proxy-authorization: Basic %b\r\n" % base64.b64encode(login.encode())

    async def open(self) -> asyncio.Transport:
        """A connection on which TLS with the server can begin. Raise OSError if there is none."""
        transport, handshake = await asyncio.get_running_loop().create_connection(_Handshake, *self._address)
        try:
            transport.write(self._request + b"\r\n")
            status = (await handshake.head).partition(b" ")[2][:3]
            if not status.startswith(b"2"):
                raise ConnectionError(f"HTTPS_PROXY answers {status.decode() if status.isdigit() else 'nothing'}")
        except BaseException:
            transport.abort()
            raise
        return transport


def tunnel_to(url: str) -> Tunnel | None:
    """None unless the environment names a proxy for this address."""
    parts = urlsplit(url)
    if parts.scheme != "https":
        return None
    proxy_url = request.getproxies_environment().get("https")
    if not proxy_url or request.proxy_bypass(parts.netloc):
        return None
    return Tunnel(proxy_url, parts.hostname or "", parts.port or 443)


class _Handshake(asyncio.Protocol):
    def __init__(self) -> None:
        self.head: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._received = b""

    def data_received(self, data: bytes) -> None:
        self._received += data
        if b"\r\n\r\n" in self._received or len(self._received) > HEAD_BYTES_MAX:
            self._end(self._received)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(b"")

    def _end(self, head: bytes) -> None:
        if not self.head.done():
            self.head.set_result(head)
