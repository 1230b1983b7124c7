"""One metered call, from its arrival to its events."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from math import inf
from time import monotonic

from msgspec.structs import replace

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.fields import Event, encode_lines
from fleetmeter_core.events.traffic import LOCAL_PROVIDER, UNNAMED_MODEL, Call, Outcome, Throttle, Timing
from fleetmeter_core.records import Record
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.times import EPOCH
from fleetmeter_producers.proxy.admission import Caller, Ticket
from fleetmeter_producers.proxy.client_reply import ClientReply
from fleetmeter_producers.proxy.http import Headers
from fleetmeter_producers.proxy.metrics import Metrics
from fleetmeter_producers.proxy.prompts import Attempt, Fingerprints
from fleetmeter_producers.proxy.recorder import Recorder
from fleetmeter_producers.proxy.upstreams import Server
from fleetmeter_producers.wire.assembly import AssemblingParser
from fleetmeter_producers.wire.charges import fill_charges, name_in
from fleetmeter_producers.wire.errors import error_document, is_out_of_money, pushback_status, retry_after_s
from fleetmeter_producers.wire.figures import Observed, fill_speeds, fill_tokens, thousandths
from fleetmeter_producers.wire.formats import Format
from fleetmeter_producers.wire.meter import Framing, Meter
from fleetmeter_producers.wire.reply import Reading
from fleetmeter_producers.wire.request import ModelRequest

# How long the usage may take to follow the model's last token, once the client has left.
USAGE_WAIT_S = 10
# W3C Trace Context: a version, and then the id of the trace.
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


@dataclass(frozen=True)
class Books:
    """What all calls share."""

    node: str
    recorder: Recorder
    metrics: Metrics
    fingerprints: Fingerprints


def disk_full() -> Refusal:
    return Refusal(503, "spool_full", "The proxy's disk is full, and it serves no call that it cannot record.")


def _new_id() -> str:
    return os.urandom(12).hex()


def _record_of(call: Call, *more: Event) -> Record:
    return Record(call.credential or call.node, encode_lines((call, *more)))


class MeteredCall:
    def __init__(self, books: Books, caller: Caller, format: Format, reply: ClientReply) -> None:
        self.id = caller.call_id or _new_id()
        self.arrived_at = monotonic()
        self.outcome: Outcome | None = None
        # Whether another server would get the call if this attempt failed now.
        self.can_fail_over: Callable[[], bool] | None = None
        self._books, self._format, self._reply = books, format, reply
        self._is_forwarded = caller.call_id is not None
        headers = reply.request.headers
        retries = headers.get(b"x-stainless-retry-count", b"")
        trace = _TRACEPARENT.match(headers[b"traceparent"]) if b"traceparent" in headers else None
        # What is known of the call however it ends.
        self._known = Call(
            id=self.id,
            node=books.node,
            provider=LOCAL_PROVIDER,
            model=UNNAMED_MODEL,
            tenant=caller.tenant,
            job=caller.job,
            ended_at=EPOCH,
            operation=format.operation,
            attempt=int(retries) if retries.isdigit() and len(retries) <= 6 else None,
            trace_id=trace[1].decode() if trace else None,
            **caller.labels,
        )
        self._attempt = Attempt(self.id)
        self._request: ModelRequest | None = None
        self._deployment: Deployment | None = None
        self._server: Server | None = None
        self._ticket: Ticket | None = None
        self._sent_at: float | None = None
        self._repeated_share: float | None = None
        self._meter: Meter | None = None
        self._throttle: Throttle | None = None
        self._reply_headers: Headers = {}
        self._turned_away: int | None = None
        self._assembler: AssemblingParser | None = None
        self._held_up = self._ended = self._left_early = False

    @property
    def was_too_large(self) -> bool:
        """Whether the request earned its attempt's 429 by its own size."""
        return bool(self._throttle and self._throttle.too_large)

    def read(self, request: ModelRequest) -> None:
        self._request, known = request, self._known
        known.model, known.streamed = request.model or UNNAMED_MODEL, request.streamed
        known.user = known.user or request.user
        if request.prompt:
            fingerprints = self._books.fingerprints
            known.fingerprint = fingerprints.of(known.tenant, request.model, request.prompt)
            known.retry_of = fingerprints.link(
                known.fingerprint, self._attempt, declared_retry=bool(known.attempt), now=self.arrived_at
            )

    def aim(self, deployment: Deployment, server: Server, ticket: Ticket | None = None) -> None:
        """Say where the call would go or, with a ticket, where it is going."""
        if deployment is not self._deployment:
            self._known.slots = self._known.hardware = self._known.quantization = None
            server.describe(self._known, deployment, None)
            # An adapter's name is never the model's own.
            if self._request and (self._request.model != deployment.model or self._known.adapter):
                self._known.adapter = server.findings.adapter(self._request.model)
        self._known.upstream = deployment.upstream if ticket else None
        self._deployment, self._server, self._ticket, self._sent_at = deployment, server, ticket, None

    @property
    def assembles_reply(self) -> bool:
        """Whether the server is asked for a stream, which alone would count every choice, and the client is not."""
        request = self._request
        assert request and self._server
        return (
            request.replies > 1
            and not request.streamed
            and request.format.usage_on_request
            and self._server.findings.kind == "llama.cpp"
        )

    def note(self) -> bool:
        """Put the call in the journal. Return whether it is on disk."""
        call = self._call("interrupted", monotonic(), 0, counted=False)
        return self._books.recorder.open(self.id, _record_of(call), self._interrupted)

    def hand_over(self) -> None:
        """Another proxy records this call."""
        self._ended = True
        self._books.recorder.withdraw(self.id)

    def take_back(self) -> None:
        """The attempt came to nothing, so the call is again one that no server has worked on."""
        self._ended = False
        self._known.status = self._sent_at = self._meter = self._throttle = self._turned_away = None

    def fail_over(self, status: int, *, is_last: bool) -> None:
        """Record this attempt as a call of its own. It has no seconds and no tokens, so it is free at any price."""
        call_id = self.id if is_last else _new_id()
        call = replace(self._known, id=call_id, outcome="error", status=status, ended_at=fleet_clock.now())
        ticket, self._ticket = self._ticket, None
        self._record(call, Timing(id=call.id), ticket)
        self._known.retry_of, self._known.upstream = call.id, None
        self.take_back()

    def on_send(self) -> None:
        assert self._server and self._deployment and self._request
        if self._sent_at is None and self._format.generates and not self._server.reports_cache_hits:
            self._repeated_share = self._server.prompts.repeated_share(
                self._deployment.model, b"".join(self._request.prompt)
            )
        self._sent_at = monotonic()
        if not self.note():
            self._sent_at = None
            raise disk_full()

    def on_head(self, status: int, headers: Headers, framing: Framing) -> bool:
        assert self._request
        self._known.status, self._reply_headers = status, headers
        headers[b"x-fleetmeter-call-id"] = self.id.encode()
        if status >= 300:
            return False
        if framing == "sse" and self.assembles_reply:
            self._assembler = AssemblingParser(self._request.replies)
            self._meter, headers[b"content-type"] = Meter(self._assembler, framing), b"application/json"
            return True
        self._assembler = None
        self._meter = Meter(self._format.parser(self._request.replies), framing, hide_usage=self._request.added_usage)
        self._known.streamed = self._meter.streamed
        return self._meter.hides_usage

    def on_body(self, data: bytes, ended: bool, now: float) -> bytes:
        meter = self._meter
        if meter is None:
            self._note_throttle(self._known.status, data)
            return data
        if not (ended or self._assembler) and meter.defer(data, now):
            return data
        data = meter.feed(data, now)
        if ended:
            data += meter.finish(now)
        reading = meter.reading
        if self._assembler:
            if reading.error or (ended and not reading.complete):
                reading.error = reading.error or {"message": "The server's reply stopped short."}
                self._turn_away(pushback_status(reading.error) or 502)
                return b""
            data = self._assembler.whole_reply() if ended else b""
        elif reading.error and not reading.outputs:
            status = pushback_status(reading.error)
            if status and self.can_fail_over and self.can_fail_over():
                self._turn_away(status)
                return b""
        # An SDK returns at the format's last event, so the record is written before that goes out.
        if ended or reading.closed:
            self.end("cancelled" if self._left_early else "ok" if reading.complete else "error")
        return data

    def _turn_away(self, status: int) -> None:
        assert self._meter
        self._turned_away = status
        self._note_throttle(status, error_document(self._meter.reading.error))

    def on_turned_away(self) -> tuple[int, bytes] | None:
        if self._turned_away and self._meter:
            return self._turned_away, error_document(self._meter.reading.error)
        return None

    def on_held_up(self) -> None:
        self._held_up = True

    def on_hang_up(self) -> float:
        assert self._deployment and self._server
        if self._ended:
            return 0
        self._catch_up()
        has_finished = self._meter is not None and self._meter.awaits_only_usage
        self._left_early = not (has_finished and self._known.streamed)
        wait_s = USAGE_WAIT_S if has_finished else 0
        if self._deployment.is_local:
            return wait_s
        # A provider bills for work that the client never sees, and only the end of the reply tells how much.
        timeout_s = self._server.upstream.hang_up_timeout_s
        return inf if timeout_s is None else max(timeout_s, wait_s)

    def end(self, outcome: Outcome, status: int | None = None) -> None:
        """Record the call. Only the first ending counts."""
        self._attempt.ended_at = now = monotonic()
        if self._ended:
            return
        self._ended = True
        self._catch_up()
        if self._meter and self._meter.reading.error:
            outcome = "error"
            error = self._meter.reading.error
            self._note_throttle(pushback_status(error), error_document(error))
        self.outcome, self._attempt.failed = outcome, outcome != "ok"
        try:
            server_queued_s = self._server_queued_s(now)
            call = self._call(outcome, now, server_queued_s)
            if status and not self._reply.begun:
                call.status = status
            self._record(call, self._timing(call, now, server_queued_s), self._ticket)
        finally:
            if self._ticket:
                self._ticket.finish()

    def _catch_up(self) -> None:
        if self._meter:
            self._meter.catch_up()

    def _record(self, call: Call, timing: Timing, ticket: Ticket | None) -> None:
        throttle = self._throttle
        if throttle:
            throttle.id = call.id
        record = _record_of(call, timing, throttle) if throttle else _record_of(call, timing)
        try:
            self._books.recorder.record(self.id, record)
        finally:
            if ticket:
                ticket.finish(call, throttle)
        self._books.metrics.observe(call, timing, listed=self._server is not None and call.model in self._server.models)

    def _interrupted(self) -> Record:
        self._catch_up()
        now = monotonic()
        call = self._call("interrupted", now, self._server_queued_s(now))
        if self._request and self._reply.begun:
            self._request.forget_text()
        return _record_of(call)

    def _call(self, outcome: Outcome, now: float, server_queued_s: float, *, counted: bool = True) -> Call:
        call, meter = replace(self._known, outcome=outcome, ended_at=fleet_clock.now()), self._meter
        if meter and self._deployment and self._server and call.model not in self._server.models:
            self._server.describe(call, self._deployment, meter.reading.model)
        # The proxy that forwarded the call will send it elsewhere, under this id, and the tenant pays for that.
        goes_elsewhere = outcome in ("interrupted", "refused") and self._is_forwarded and not self._reply.begun
        if goes_elsewhere:
            call.id = _new_id()
        elif self._request and self._sent_at is not None:
            call.sent_at = call.ended_at - timedelta(seconds=now - self._sent_at - server_queued_s)
            # A server that answers with an error has done no work to count.
            if counted and (meter or not call.status):
                reading = meter.reading if meter else Reading()
                fill_tokens(call, self._request, reading)
                call.response_id = name_in(reading.id)
                if call.credential:
                    fill_charges(call, self._request, reading)
        return call

    def _timing(self, call: Call, now: float, server_queued_s: float) -> Timing:
        timing = Timing(id=call.id)
        if self._sent_at is None or self._ticket is None:
            if call.outcome in ("cancelled", "interrupted", "queue_timeout"):
                timing.queued_ms = thousandths((now - self.arrived_at) * 1000)
            return timing
        timing.queued_ms = thousandths((self._ticket.queued_s + server_queued_s) * 1000)
        timing.server_queued_ms = thousandths(server_queued_s * 1000) or None
        timing.concurrency = self._ticket.concurrency()
        if self._meter and self._server:
            if call.cached_tokens is not None and self._server.findings.kind != "ollama":
                self._server.reports_cache_hits, self._repeated_share = True, None
            observed = Observed(self._sent_at + server_queued_s, self._repeated_share, self._held_up)
            fill_speeds(timing, call, self._meter, observed)
        return timing

    def _server_queued_s(self, now: float) -> float:
        """The wait inside the server, which cannot have gone on past its first output."""
        meter = self._meter
        if not (meter and (timings := meter.reading.timings) and self._sent_at):
            return 0
        before_output_s = (meter.first_output_at or now) - self._sent_at
        if (
            timings.queued_ms is None
            and self._ticket
            and self._ticket.waits_in_server
            and timings.prompt_ms is not None
        ):
            # llama.cpp reports no wait. With all its slots taken, the wait is what its timings leave unexplained.
            worked_ms = timings.prompt_ms + (0 if meter.streamed else timings.decode_ms or 0)
            return max(before_output_s - worked_ms / 1000, 0)
        return min((timings.queued_ms or 0) / 1000, before_output_s)

    def _note_throttle(self, status: int | None, body: bytes = b"") -> None:
        deployment = self._deployment
        assert deployment and self._sent_at and self._ticket and self._request
        if status and (status == 429 or status >= 500):
            ended_at = fleet_clock.now()
            wait_s = retry_after_s(self._reply_headers, ended_at)
            self._throttle = Throttle(
                id=self.id,
                node=deployment.node,
                provider=deployment.provider,
                credential=deployment.credential,
                status=status,
                sent_at=ended_at - timedelta(seconds=monotonic() - self._sent_at),
                ended_at=ended_at,
                retry_after_ms=None if wait_s is None else wait_s * 1000,
                out_of_money=status == 429 and is_out_of_money(body),
                too_large=self._ticket.is_too_large(self._request, self._reply_headers, body)
                if status == 429
                else None,
                fleet_cap=self._ticket.fleet_cap,
            )
