"""The side that clients call. A client that hangs up cancels its request's task, unless that asks to go on."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable, Coroutine
from http.client import responses
from itertools import chain
from time import monotonic
from typing import Any, cast

import httptools

from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.http import HEAD_BYTES_MAX, Headers, header_lines, headers_from
from fleetmeter_producers.proxy.http.memory import RequestMemory

# Longer than the SDKs and load balancers keep an idle connection, so that it is they who close it.
IDLE_MAX_S = 120
# Beyond this much unsent, the reply's source is paused.
UNSENT_BYTES_MAX = 64 * 2**10
# A longer body is read only if its headers name a tenant that has room for it, so that nobody can fill the memory.
UNCOUNTED_BYTES_MAX = 64 * 2**10
READ_BYTES_MAX = 2**20

_STATUS_LINES = {
    status: b"HTTP/1.1 %d %b\r\n" % (status, responses.get(status, "Unknown").encode()) for status in range(1000)
}


class Request:
    """A request, and the means to answer it."""

    __slots__ = (
        "_chunked",
        "_head",
        "body",
        "connection",
        "fault",
        "headers",
        "held_bytes",
        "keep_alive",
        "method",
        "state",
        "target",
        "tenant",
    )

    def __init__(self, connection: ClientConnection) -> None:
        self.connection = connection
        self.method = self.target = self.body = self._head = b""
        self.headers: Headers = {}
        self.keep_alive = self._chunked = False
        # Why the request could not be read whole, if it could not.
        self.fault: Refusal | None = None
        self.state = "unanswered"
        # What the body counts for in the server's RequestMemory, and against whom.
        self.held_bytes, self.tenant = 0, ""

    def forget_body(self) -> None:
        self.body = b""
        if self.held_bytes:
            self.connection.server.memory.give_back(self.tenant, self.held_bytes)
            self.held_bytes = 0

    @property
    def path(self) -> str:
        return self.target.partition(b"?")[0].decode("latin-1")

    def respond(self, status: int, body: bytes, headers: bytes = b"content-type: application/json\r\n") -> None:
        self.begin(status, headers, len(body))
        self.write(b"" if self.method == b"HEAD" else body, last=True)

    def begin(self, status: int, headers: bytes, length: int | None) -> None:
        """Set the reply's head, which goes out with the next write."""
        self._chunked = length is None and self.connection.takes_chunks
        if length is not None:
            headers += b"content-length: %d\r\n" % length
        elif self._chunked:
            headers += b"transfer-encoding: chunked\r\n"
        closing = b"" if self.keep_alive and not self.connection.server.closing else b"connection: close\r\n"
        self._head = b"%b%b%b\r\n" % (_STATUS_LINES[status], headers, closing)
        self.state = "begun"

    def write(self, data: bytes, *, last: bool = False) -> None:
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            if last:
                data += b"0\r\n\r\n"
        if self._head:
            data, self._head = self._head + data, b""
        if last:
            self.state = "answered"
        transport = self.connection.transport
        if data and not transport.is_closing():
            transport.write(data)


Handler = Callable[[Request], Coroutine[Any, Any, None]]


class _Stop(Exception):
    """Ends parsing from inside a callback."""


class ClientConnection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    _body: bytes | bytearray
    _bytes_since_body: int

    def __init__(self, server: HttpServer) -> None:
        self.task: asyncio.Task[None] | None = None
        self.active_at = monotonic()
        self.takes_chunks = True
        # Told True when the client falls behind, and False when it has caught up.
        self.on_backlog: Callable[[bool], None] | None = None
        # Asked when the client has left: whether its request's task should go on.
        self.on_hang_up: Callable[[], bool] | None = None
        self.server = server
        self.loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[Request] = deque()
        self._deaf = self._backlogged = False
        self._expect_request()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(UNSENT_BYTES_MAX)
        self.server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        for request in (*self._requests, self._request):
            request.forget_body()
        self._requests.clear()
        self._expect_request()
        # The parser and the request refer back to this object, and would keep it until the next collection.
        del self._parser, self._request
        self.server.connections.discard(self)
        if self.task and not (self.on_hang_up and self.on_hang_up()):
            # A task that is cancelled before its first step never runs, and its call would leave no row.
            self.loop.call_soon(self.task.cancel)

    def pause_writing(self) -> None:
        self._backlogged = True
        if self.on_backlog:
            self.on_backlog(True)

    def resume_writing(self) -> None:
        self._backlogged = False
        if self.on_backlog:
            self.on_backlog(False)
        self._start_next()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.server.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._parse(self.server.read_buffer[:nbytes])

    def _parse(self, data: bytes | memoryview) -> None:
        if self._deaf:
            return
        self.active_at = monotonic()
        request, body_bytes = self._request, len(self._body)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(bytes(data[upgrade.args[0] :]))
        except httptools.HttpParserError:
            self._refuse(Refusal(400, "invalid_request", "The request is not valid HTTP/1.1."))
        else:
            # httptools gathers a header or a trailer that has not ended without telling.
            if request is self._request:
                self._bytes_since_body = self._bytes_since_body + len(data) if len(self._body) == body_bytes else 0
                if self._bytes_since_body > HEAD_BYTES_MAX:
                    self._refuse(_head_too_large())

    def on_url(self, part: bytes) -> None:
        self._request.target += part

    def on_header(self, *name_and_value: bytes) -> None:
        self._header_pairs.append(name_and_value)

    def on_headers_complete(self) -> None:
        if sum(map(len, chain(*self._header_pairs))) > HEAD_BYTES_MAX:
            self._stop(_head_too_large())
        request = self._request
        request.headers = headers_from(self._header_pairs)
        request.method = self._parser.get_method()
        self.takes_chunks = self._parser.get_http_version() == "1.1"
        self._check_size(int(request.headers.get(b"content-length", 0)))
        if b"expect" in request.headers and not self.task:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        # Most bodies come in one read, and are then not copied again.
        if not self._body:
            self._body = part
        else:
            self._body = bytearray(self._body) if isinstance(self._body, bytes) else self._body
            self._body += part
        self._check_size(len(self._body))

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            self._request.body = bytes(self._body)
            self._request.keep_alive = self.takes_chunks and self._parser.should_keep_alive()
            self._submit()

    def _expect_request(self) -> None:
        self._request = Request(self)
        self._body = b""
        self._header_pairs: list[tuple[bytes, ...]] = []
        self._bytes_since_body = 0

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 with each request, and httptools then skips the body. Read it again without."""
        request = self._request
        if request.headers.pop(b"upgrade", None) is None:
            self._refuse(Refusal(400, "invalid_request", "This proxy opens no tunnels."))
            return
        self._parser = httptools.HttpRequestParser(self)
        self._expect_request()
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method, request.target, header_lines(request.headers.items()))
        self._parse(head + rest)

    def _check_size(self, size: int) -> None:
        request, memory = self._request, self.server.memory
        if size > (limit := memory.settings.request_bytes_max):
            self._stop(Refusal(413, "request_too_large", f"The request is larger than {limit} bytes."))
        if size > UNCOUNTED_BYTES_MAX and size > request.held_bytes:
            try:
                request.tenant = request.tenant or self.server.tenant_of(request.headers)
                memory.take(request.tenant, size - request.held_bytes)
            except Refusal as refusal:
                self._stop(refusal)
            request.held_bytes = size

    def _stop(self, fault: Refusal) -> None:
        self._refuse(fault)
        raise _Stop

    def _refuse(self, fault: Refusal) -> None:
        if not self._deaf:
            self._deaf = True
            self._request.fault = fault
            self._submit()

    def _submit(self) -> None:
        self._requests.append(self._request)
        self._expect_request()
        self._start_next()
        if self._requests:
            self.transport.pause_reading()

    def _start_next(self) -> None:
        if self._requests and not self.task and not self._backlogged and not self.transport.is_closing():
            self.task = self.loop.create_task(self._answer(self._requests.popleft()))
            self.server.tasks.add(self.task)
            if not self._requests:
                self.transport.resume_reading()

    async def _answer(self, request: Request) -> None:
        try:
            await self.server.handler(request)
        finally:
            request.forget_body()
            assert self.task
            self.server.tasks.discard(self.task)
            self.task = self.on_backlog = None
            self.active_at = monotonic()
            if request.fault and not self.transport.is_closing():
                # Closing on a client that is still sending would reset the connection and lose the answer.
                # TLS cannot close one direction, so there the client closes, as the answer tells it to.
                if self.transport.can_write_eof():
                    self.transport.write_eof()
            elif request.keep_alive and request.state == "answered" and not self.server.closing:
                self._start_next()
            else:
                self.transport.close()


class HttpServer:
    def __init__(self, handler: Handler, tenant_of: Callable[[Headers], str], memory: RequestMemory) -> None:
        self.handler, self.tenant_of, self.memory = handler, tenant_of, memory
        self.connections: set[ClientConnection] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        # From now on each reply closes its connection.
        self.closing = False
        # All connections read into this, which saves a copy of each prompt. The parser keeps nothing of it.
        self.read_buffer = memoryview(bytearray(READ_BYTES_MAX))
        self._listener: asyncio.Server | None = None

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(lambda: ClientConnection(self), host, port, backlog=4096, ssl=tls)
        return int(self._listener.sockets[0].getsockname()[1])

    def close_idle(self, idle_s: float = IDLE_MAX_S) -> None:
        before = monotonic() - idle_s
        for connection in [each for each in self.connections if not each.task and each.active_at <= before]:
            connection.transport.abort()

    async def close(self, flush_s: float) -> None:
        """Take no more requests, and cancel those that are still running."""
        self.closing = True
        if self._listener:
            self._listener.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        for connection in list(self.connections):
            connection.transport.close()
        # The end of a reply may still be on its way to a slow client.
        give_up_at = monotonic() + flush_s
        while monotonic() < give_up_at and any(each.transport.get_write_buffer_size() for each in self.connections):
            await asyncio.sleep(0.01)
        self.close_idle(0)


def _head_too_large() -> Refusal:
    return Refusal(431, "request_too_large", f"The request's headers are larger than {HEAD_BYTES_MAX} bytes.")
