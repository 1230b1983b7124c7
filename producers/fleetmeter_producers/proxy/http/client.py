"""The side that calls servers, over connections that are kept for the next call."""

import asyncio
import os
import socket
import ssl
from time import monotonic
from typing import Protocol, cast
from urllib.parse import urlsplit

import httptools

from fleetmeter_producers.proxy.http import Headers, headers_from
from fleetmeter_producers.proxy.http.tunnel import Tunnel
from fleetmeter_transport.tls import client_context

IDLE_MAX_S = 30
FETCH_BYTES_MAX = 16 * 2**20


class Receiver(Protocol):
    def on_head(self, status: int, headers: Headers) -> None: ...

    def on_data(self, data: bytes, ended: bool) -> None:
        """All of the body that one read brought. It follows the head at once, even if that is nothing."""

    def on_failure(self, error: Exception) -> None:
        """The reply will not end. The connection is closed."""


class ServerConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, idle: dict[ServerConnection, float]) -> None:
        self.reused = False
        self._idle = idle
        self._parts: list[bytes] = []
        # The parser's callback for each piece of the body.
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._headers: Headers = {}
        self._header_pairs: list[tuple[bytes, ...]] = []
        self._status = 0
        self._head_is_new = self._ended = self._keep_alive = self._held = False

    def send(self, head: bytes, body: bytes, receiver: Receiver) -> None:
        self._receiver, self._headers = receiver, {}
        self._status, self._ended = 0, False
        self.transport.writelines((head, body))

    def abandon(self, receiver: Receiver) -> None:
        """Hang up, unless the receiver's reply has ended."""
        if self._receiver is receiver:
            self._receiver = None
            self.transport.abort()

    def hold(self, receiver: Receiver, held: bool) -> None:
        if self._receiver is receiver and not self.transport.is_closing():
            self._held = held
            (self.transport.pause_reading if held else self.transport.resume_reading)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        del self._parser
        receiver, self._receiver = self._receiver, None
        if receiver is None:
            return
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._status and not framed and exc is None:
            receiver.on_data(b"", True)
        else:
            receiver.on_failure(ConnectionError("it closed the connection"))

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None:
            self.transport.abort()
            return
        try:
            self._parse(data)
            if self._head_is_new:
                self._head_is_new = False
                receiver.on_head(self._status, self._headers)
            if self._status:
                data = b"".join(self._parts)
                self._parts.clear()
                if self._ended:
                    self._release()
                receiver.on_data(data, self._ended)
        except Exception as error:
            self.abandon(receiver)
            receiver.on_failure(error)

    def on_header(self, *name_and_value: bytes) -> None:
        # What follows a chunked body is a trailer.
        if not self._status:
            self._header_pairs.append(name_and_value)

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 and not self._status:
            self._status, self._head_is_new = status, True
            self._headers = headers_from(self._header_pairs)
        self._header_pairs.clear()

    def on_message_complete(self) -> None:
        self._ended = self._status > 0
        self._keep_alive = self._parser.should_keep_alive()

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self._keep_alive = False
            if not self._ended:
                raise ConnectionError("its answer is not HTTP") from None

    def _release(self) -> None:
        self._receiver = None
        # A server that answered before it had the whole request would read the rest as another.
        if self._keep_alive and not self._held and not self.transport.get_write_buffer_size():
            self.reused = True
            self._idle[self] = monotonic()
        else:
            self.transport.abort()


class Origin:
    """One scheme, host and port."""

    def __init__(
        self, url: str, *, connect_timeout_s: float, ca_file: str | None = None, tunnel: Tunnel | None = None
    ) -> None:
        parts = urlsplit(url)
        self._tls = client_context(ca_file) if parts.scheme == "https" else None
        self._host, self._port = parts.hostname or "", parts.port or (443 if self._tls else 80)
        self._authority = parts.netloc.encode()
        self._connect_timeout_s, self._tunnel = connect_timeout_s, tunnel
        self._idle: dict[ServerConnection, float] = {}

    def head(self, method: bytes, target: bytes, headers: bytes, length: int | None = None) -> bytes:
        if length is not None:
            headers += b"content-length: %d\r\n" % length
        return b"%b %b HTTP/1.1\r\nhost: %b\r\n%b\r\n" % (method, target, self._authority, headers)

    async def connect(self, *, fresh: bool = False) -> ServerConnection:
        """Raise OSError if the server cannot be reached."""
        while self._idle and not fresh:
            connection, _ = self._idle.popitem()
            if not connection.transport.is_closing():
                return connection
        loop, connection = asyncio.get_running_loop(), ServerConnection(self._idle)
        async with asyncio.timeout(self._connect_timeout_s):
            if self._tunnel and self._tls:
                secured = await loop.start_tls(
                    await self._tunnel.open(), connection, self._tls, server_hostname=self._host
                )
                connection.connection_made(cast(asyncio.Transport, secured))
            else:
                await loop.create_connection(lambda: connection, self._host, self._port, ssl=self._tls)
        return connection

    async def fetch(self, target: bytes, headers: bytes, body: bytes | None = None) -> tuple[int, bytes]:
        """GET, or POST if there is a body."""
        connection, fetch = await self.connect(fresh=True), _Fetch()
        method, length = (b"GET", None) if body is None else (b"POST", len(body))
        connection.send(self.head(method, target, headers + b"connection: close\r\n", length), body or b"", fetch)
        try:
            return await fetch.reply
        finally:
            connection.transport.abort()

    def close_idle(self, idle_s: float = IDLE_MAX_S) -> None:
        before = monotonic() - idle_s
        for connection in [each for each, since in self._idle.items() if since <= before]:
            connection.transport.abort()


class _Fetch:
    def __init__(self) -> None:
        self.reply: asyncio.Future[tuple[int, bytes]] = asyncio.get_running_loop().create_future()
        self._status = 0
        self._body = bytearray()

    def on_head(self, status: int, headers: Headers) -> None:
        self._status = status

    def on_data(self, data: bytes, ended: bool) -> None:
        self._body += data
        if len(self._body) > FETCH_BYTES_MAX:
            raise ConnectionError("its answer is too long")
        if ended and not self.reply.done():
            self.reply.set_result((self._status, bytes(self._body)))

    def on_failure(self, error: Exception) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)


def reason(error: OSError) -> str:
    """Why a connection failed, without the address, which a tenant need not learn."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its TLS certificate is not trusted"
    if isinstance(error, ssl.SSLError):
        return "TLS failed"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, socket.gaierror):
        return "its host name is not known"
    if error.errno:
        return os.strerror(error.errno).lower()
    return str(error) if type(error) is ConnectionError else "the connection failed"
