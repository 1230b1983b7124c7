"""Carries one request to a server and its reply back, as it comes."""

import asyncio
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import Protocol

from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.client_reply import ClientReply
from fleetmeter_producers.proxy.failures import AttemptFailed, ServerError, Unreachable
from fleetmeter_producers.proxy.http import HOP_BY_HOP, Headers, header_lines
from fleetmeter_producers.proxy.http.client import Origin, ServerConnection, reason
from fleetmeter_producers.wire.meter import DOCUMENT_BYTES_MAX, Framing, framing_of

ERROR_BYTES_MAX = 2**20
# A kept connection that closes this soon after a send had been closed before it, as llama.cpp does after a stream.
STALE_CONNECTION_S = 1
# A shorter key is a placeholder, such as "ollama", which an error may well hold as a word.
SECRET_LENGTH_MIN = 8
WATCH_INTERVAL_S = 0.25

_CLIENTS_OWN = HOP_BY_HOP | frozenset(
    b"host expect accept-encoding origin referer cookie authorization x-api-key api-key x-goog-api-key "
    b"openai-organization openai-project".split()
)
# A redirect would send the client round the proxy, and llama.cpp lets any web page read its replies.
_SERVERS_OWN = HOP_BY_HOP | frozenset(
    b"set-cookie location alt-svc access-control-allow-origin access-control-allow-credentials".split()
)


class Watch:
    """Holds running calls to their time limits. One timer for all costs less than one for each."""

    def __init__(self) -> None:
        self.relays: set[Relay] = set()
        self._ticking = False

    def add(self, relay: Relay) -> None:
        self.relays.add(relay)
        if not self._ticking:
            self._tick()

    def heard_since(self, since: float) -> bool:
        return any(relay.status and relay.heard_at > since for relay in self.relays)

    def _tick(self) -> None:
        self._ticking = bool(self.relays)
        if self._ticking:
            asyncio.get_running_loop().call_later(WATCH_INTERVAL_S, self._tick)
        now = monotonic()
        for relay in self.relays:
            relay.check_time(now)


@dataclass(frozen=True, slots=True)
class Destination:
    # What to call it in an error.
    name: str
    origin: Origin
    # The headers that let the proxy in, and the secret in them.
    headers: bytes
    secret: bytes | None
    stall_timeout_s: float
    call_timeout_s: float
    # The client's headers that `headers` takes the place of.
    replaced: frozenset[bytes] = frozenset()
    watch: Watch = field(default_factory=Watch)


class Tap(Protocol):
    """What meters a call as it passes."""

    def on_send(self) -> None: ...

    def on_head(self, status: int, headers: Headers, framing: Framing) -> bool:
        """Return whether the client may get other bytes than the server sent."""

    def on_body(self, data: bytes, ended: bool, now: float) -> bytes:
        """Return what the client gets."""

    def on_turned_away(self) -> tuple[int, bytes] | None:
        """The status and body that the reply so far stands for, if it is only an error and is best not sent."""

    def on_held_up(self) -> None: ...

    def on_hang_up(self) -> float:
        """The client has left. Return for how many seconds the reply is still worth reading."""


class _Stale(Exception):
    pass


class Relay:
    def __init__(
        self,
        reply: ClientReply,
        destination: Destination,
        tap: Tap | None = None,
        is_hopeless: Callable[[], bool] = lambda: False,
    ) -> None:
        """`is_hopeless` is asked until the reply begins: whether to give up on a server that has frozen."""
        self._reply, self._request, self._to, self._tap = reply, reply.request, destination, tap
        self._is_hopeless = is_hopeless
        self.sent = False
        self.status = 0
        self._framing: Framing = "whole"
        self._reply_headers = b""
        self._length: int | None = None
        self._error_body = bytearray()
        self._inflater: zlib._Decompress | None = None
        self._passes_encoded = self._held = False
        self._read_until = inf
        # How long the client has kept the proxy from reading, and how much is added to the call's time limit.
        self._held_s = self._extra_s = 0.0

    async def run(self, target: bytes, body: bytes, *, streamed: bool = False) -> None:
        """Return once the client has been given the whole reply. Otherwise raise a Refusal, and tell it nothing."""
        # A compressor could hold tokens back, so a stream is asked for plain.
        encoding = b"gzip" if not streamed and self._accepts(b"gzip") else b"identity"
        dropped = _CLIENTS_OWN | self._to.replaced if self._to.replaced else _CLIENTS_OWN
        headers = header_lines(
            [
                header
                for header in self._request.headers.items()
                if header[0] not in dropped and not header[0].startswith(b"x-fleetmeter-")
            ]
        )
        headers += b"accept-encoding: %b\r\n%b" % (encoding, self._to.headers)
        self._unsent = (self._to.origin.head(b"POST", target, headers, len(body)), body)
        del body
        try:
            await self._exchange(fresh=False)
        except _Stale:
            await self._exchange(fresh=True)

    def on_head(self, status: int, headers: Headers) -> None:
        self.status, self._unsent = status, (b"", b"")
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if status < 300:
            self._framing = framing_of(headers.get(b"content-type", b""))
        edited = self._tap.on_head(status, headers, self._framing) if self._tap else False
        if encoding in (b"gzip", b"deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            # A keep-alive may come first, and its head says nothing of compression.
            may_pass = status < 300 and not edited and self._framing == "whole" and not self._reply.has_head
            self._passes_encoded = may_pass and self._accepts(encoding)
            if not self._passes_encoded:
                edited = True
                del headers[b"content-encoding"]
        else:
            self._passes_encoded = encoding != b"identity"
        self._reply_headers = self._redact(
            header_lines([each for each in headers.items() if each[0] not in _SERVERS_OWN])
        )
        if not edited and b"content-length" in headers:
            self._length = int(headers[b"content-length"])

    def on_data(self, data: bytes, ended: bool) -> None:
        self.heard_at = now = monotonic()
        shown = self._inflate(data) if self._inflater else data
        if self.status >= 300:
            self._gather_error(shown, ended, now)
            return
        if self._tap:
            shown = self._tap.on_body(shown, ended, now)
        if self._passes_encoded:
            shown = data
        elif self._to.secret and self._framing != "whole" and b'"error"' in shown:
            shown = self._redact(shown)
        if not self._reply.begun and not self._begin(bool(shown) or ended):
            return
        self._reply.write(shown, ended, now)
        if ended:
            self._finish()

    def on_failure(self, error: Exception) -> None:
        if not isinstance(error, OSError):
            self._finish(error)
        elif self._connection.reused and not self.status and monotonic() - self._sent_at < STALE_CONNECTION_S:
            self._finish(_Stale())
        else:
            message = f"The reply of {self._to.name} broke off: {reason(error)}."
            self._finish(AttemptFailed(502, "upstream_failed", message))

    def check_time(self, now: float) -> None:
        to = self._to
        overlong = now - self._sent_at >= to.call_timeout_s + self._extra_s
        stalled = now - self.heard_at >= to.stall_timeout_s
        if now >= self._read_until:
            self._done.cancel()
        elif self._held and (overlong or stalled):
            self._request.connection.transport.abort()
        elif overlong:
            message = f"Gave up on {to.name}, which took over {to.call_timeout_s:g} s."
            self._finish(Refusal(504, "upstream_timeout", message, outcome="error"))
        elif stalled or (not self._reply.begun and self._is_hopeless()):
            message = f"Gave up on {to.name}, which was silent for {now - self.heard_at:.0f} s."
            self._finish(AttemptFailed(504, "upstream_timeout", message))

    def _begin(self, has_body: bool) -> bool:
        """The head waits for the body. vLLM sends its own before it has begun on the call, and may yet fail."""
        if self._tap and (error := self._tap.on_turned_away()):
            self._finish(ServerError(error[0], b"content-type: application/json\r\n", self._redact(error[1])))
        elif has_body:
            framing = "whole" if self._passes_encoded else self._framing
            self._reply.begin(self.status, self._reply_headers, self._length, framing)
        return self._reply.begun

    async def _exchange(self, *, fresh: bool) -> None:
        try:
            self._connection: ServerConnection = await self._to.origin.connect(fresh=fresh)
        except OSError as error:
            raise Unreachable(self._to.name, error) from None
        client = self._request.connection
        if client.transport.is_closing():
            # The task is about to be cancelled, and a provider would bill for a call that nobody reads.
            self._connection.transport.abort()
            raise asyncio.CancelledError
        self._done: asyncio.Future[None] = client.loop.create_future()
        self._sent_at = self.heard_at = monotonic()
        self._to.watch.add(self)
        client.on_backlog, client.on_hang_up = self._hold, self._read_on
        try:
            if self._tap:
                self._tap.on_send()
            if self._connection.transport.is_closing():
                self.on_failure(ConnectionError("it closed the connection"))
            else:
                self._connection.send(*self._unsent, self)
                self.sent = True
            await self._done
        finally:
            client.on_hang_up = None
            self._to.watch.relays.remove(self)
            self._connection.abandon(self)

    def _finish(self, error: Exception | None = None) -> None:
        self._connection.abandon(self)
        if self._done.done():
            return
        if error:
            self._done.set_exception(error)
        else:
            self._done.set_result(None)

    def _read_on(self) -> bool:
        """Whether the reply is read to its end though the client has left."""
        wait_s = self._tap.on_hang_up() if self._tap else 0
        self._read_until = monotonic() + wait_s
        if wait_s and self._held:
            self._hold(False)
        # Or a client could read so slowly that the time ran out before the usage came.
        self._extra_s = self._held_s
        return wait_s > 0

    def _hold(self, held: bool) -> None:
        now = monotonic()
        if self._held:
            self._held_s += now - self.heard_at
        self._held, self.heard_at = held, now
        self._connection.hold(self, held)
        if self._tap:
            self._tap.on_held_up()

    def _gather_error(self, data: bytes, ended: bool, now: float) -> None:
        """An error is read whole, since it may quote the key."""
        self._error_body += data
        if ended or len(self._error_body) > ERROR_BYTES_MAX:
            body = self._redact(bytes(self._error_body))[:ERROR_BYTES_MAX]
            if self._tap:
                self._tap.on_body(body, True, now)
            self._finish(ServerError(self.status, self._reply_headers, body))

    def _inflate(self, data: bytes) -> bytes:
        assert self._inflater
        try:
            plain = self._inflater.decompress(data, DOCUMENT_BYTES_MAX)
        except zlib.error:
            raise ConnectionError("its compression is corrupt") from None
        if self._inflater.unconsumed_tail:
            raise ConnectionError("its answer is too long")
        return plain

    def _accepts(self, encoding: bytes) -> bool:
        return encoding in self._request.headers.get(b"accept-encoding", b"")

    def _redact(self, data: bytes) -> bytes:
        secret = self._to.secret
        return data.replace(secret, b"*" * len(secret)) if secret and len(secret) >= SECRET_LENGTH_MIN else data
