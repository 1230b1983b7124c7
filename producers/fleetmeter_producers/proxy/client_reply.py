"""The client's side of a call. It outlasts the attempts, and keeps a stream alive while that waits."""

import asyncio
from collections.abc import Callable
from time import monotonic

from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.failures import ServerError
from fleetmeter_producers.proxy.http.server import Request
from fleetmeter_producers.wire.errors import error_body, error_event
from fleetmeter_producers.wire.formats import Dialect
from fleetmeter_producers.wire.meter import Framing

_EVENT_ENDS = {"sse": (b"\n\n", b"\r\n\r\n"), "ndjson": (b"\n",), "whole": ()}
# Ollama's clients fail on an empty line, but JSON may begin with spaces.
_KEEP_ALIVES = {"sse": b": keep-alive\n\n", "ndjson": b" "}
_CONTENT_TYPES = {"sse": b"text/event-stream", "ndjson": b"application/x-ndjson"}


class ClientReply:
    __slots__ = ("_framing", "_last_written", "_timer", "_written_at", "begun", "on_begin", "request")

    def __init__(self, request: Request) -> None:
        self.request = request
        # Whether any of a server's reply has gone out. Until then the call can go to another.
        self.begun = False
        self.on_begin: Callable[[], None] | None = None
        # "whole" also stands for a stream into which nothing can be put, such as a compressed one.
        self._framing: Framing = "whole"
        self._last_written = b""
        self._written_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_head(self) -> bool:
        return self.request.state != "unanswered"

    @property
    def is_abandoned(self) -> bool:
        return self.request.connection.transport.is_closing()

    def keep_alive(self, interval_s: float, headers: bytes) -> None:
        """From now until `close`, break each silence of `interval_s`. The first time fixes the status at 200."""
        silent_s = monotonic() - self._written_at
        if self._timer and silent_s >= interval_s:
            if not self.has_head:
                self._framing = "ndjson" if self._dialect() == "ollama" else "sse"
                head = b"content-type: %b\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"
                self.request.begin(200, head % _CONTENT_TYPES[self._framing] + headers, None)
            if self._is_between_events():
                self.request.write(_KEEP_ALIVES[self._framing])
        wait_s = interval_s - silent_s if silent_s < interval_s else interval_s
        self._timer = self.request.connection.loop.call_later(wait_s, self.keep_alive, interval_s, headers)

    def close(self) -> None:
        self.on_begin = None
        if self._timer:
            self._timer.cancel()

    def begin(self, status: int, headers: bytes, length: int | None, framing: Framing) -> None:
        self.begun = True
        # A long stream need not keep a long prompt in memory.
        self.request.forget_body()
        if self.on_begin:
            self.on_begin()
        if not self.has_head:
            self._framing = framing if length is None else "whole"
            self.request.begin(status, headers, length)

    def write(self, data: bytes, last: bool, now: float) -> None:
        if data:
            self._last_written, self._written_at = data, now
        self.request.write(data, last=last)

    def refuse(self, refusal: Refusal) -> None:
        """With the refusal's own status if none has gone out, and else as the stream's last event."""
        request, error = self.request, (self._dialect(), refusal.status, refusal.code, refusal.message)
        if self.has_head:
            if self._is_between_events():
                # A reply that breaks off is left without its proper end, so that no client takes it for whole.
                request.write(error_event(*error), last=not self.begun)
        elif isinstance(refusal, ServerError):
            request.respond(refusal.status, refusal.body, refusal.headers)
        else:
            headers = b"content-type: application/json\r\n"
            if refusal.retry_after_s is not None:
                headers += b"retry-after: %d\r\n" % refusal.retry_after_s
            headers += "".join(f"{name}: {value}\r\n" for name, value in refusal.extra_headers.items()).encode()
            request.respond(refusal.status, error_body(*error), headers)

    def _is_between_events(self) -> bool:
        ends = _EVENT_ENDS[self._framing]
        at_an_end = not self._last_written or self._last_written.endswith(ends)
        return self.request.state == "begun" and bool(ends) and at_an_end

    def _dialect(self) -> Dialect:
        request = self.request
        if request.path.startswith("/api/"):
            return "ollama"
        anthropic = request.path.startswith("/v1/messages") or b"anthropic-version" in request.headers
        return "anthropic" if anthropic else "openai"
