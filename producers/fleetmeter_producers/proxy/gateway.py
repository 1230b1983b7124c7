"""What the proxy does with a request: identify, parse, route, admit, relay and record."""

import asyncio
import logging
from collections.abc import Sequence
from math import inf

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy import metrics, model_lists
from fleetmeter_producers.proxy.admission import Admission, Ask, Caller, Forward, Ticket
from fleetmeter_producers.proxy.call import Books, MeteredCall, disk_full
from fleetmeter_producers.proxy.http import header_lines
from fleetmeter_producers.proxy.http.client import Origin
from fleetmeter_producers.proxy.http.server import Request
from fleetmeter_producers.proxy.relay import Destination, Relay, Unreachable
from fleetmeter_producers.proxy.upstreams import Upstreams
from fleetmeter_producers.wire.errors import error_body
from fleetmeter_producers.wire.formats import FORMATS, Dialect, Format
from fleetmeter_producers.wire.request import BadRequest, ModelRequest, parse_request

# After a longer wait the disk is checked again, since it may have filled meanwhile.
DISK_CHECK_STALE_S = 0.01
PEER_CONNECT_TIMEOUT_S = 2
# The peer enforces its upstream's own limits. This one is for a peer whose machine has vanished.
PEER_STALL_TIMEOUT_S = 3600

log = logging.getLogger(__name__)

# Token counting passes unmetered, to a server that takes the format on the right.
_COUNTING_PATHS = {
    "/v1/messages/count_tokens": FORMATS["/v1/messages"],
    "/v1/responses/input_tokens": FORMATS["/v1/responses"],
    "/tokenize": FORMATS["/v1/completions"],
}


class Gateway:
    def __init__(self, admission: Admission, upstreams: Upstreams, books: Books) -> None:
        self.peers: dict[str, Origin] = {}
        self._admission, self._upstreams, self._books = admission, upstreams, books

    async def handle(self, request: Request) -> None:
        try:
            await self._dispatch(request)
        except Refusal as refusal:
            _refuse(request, refusal)
        except asyncio.CancelledError:
            _refuse(request, _stopping())
            raise
        except Exception:
            log.exception("The proxy failed on a request to %r.", request.path)
            _refuse(request, Refusal(500, "proxy_error", "The proxy failed on this request. Its log says why."))

    async def _dispatch(self, request: Request) -> None:
        path, post, get = request.path, request.method == b"POST", request.method in (b"GET", b"HEAD")
        if post and path in FORMATS:
            await self._meter(request, self._admission.identify(request.headers), FORMATS[path])
        elif request.fault:
            raise request.fault
        elif post and path in _COUNTING_PATHS:
            await self._count_tokens(request, self._admission.identify(request.headers), _COUNTING_PATHS[path])
        elif post and path == "/fleet/slot":
            request.respond(200, await self._admission.serve_peer(request.headers, request.body))
        elif model_lists.answers(request.method, path):
            caller = self._admission.identify(request.headers)
            await self._upstreams.ask()
            request.respond(
                200, await model_lists.answer(path, request.body, self._admission.models(caller), self._upstreams)
            )
        # Ollama's command line asks for / before anything else.
        elif get and path in ("/healthz", "/"):
            if not self._books.recorder.has_room():
                raise disk_full()
            request.respond(200, b'{"status":"ok"}')
        elif get and path == "/metrics":
            self._admission.check_monitor(request.headers)
            request.respond(200, self._books.metrics.render(), b"content-type: %b\r\n" % metrics.CONTENT_TYPE)
        else:
            message = f"Fleetmeter passes on only model lists, token counts and POSTs to {', '.join(FORMATS)}."
            raise Refusal(404, "unknown_path", message)

    async def _meter(self, request: Request, caller: Caller, format: Format) -> None:
        if not self._books.recorder.has_room():
            raise disk_full()
        call = MeteredCall(self._books, caller, format, request.headers)
        try:
            parsed = _parse(request, format)
            call.read(parsed)
            deployments = await self._route(parsed)
            if deployments:
                call.aim(deployments[0], self._upstreams.servers[deployments[0].upstream])
            while not await self._attempt(request, caller, call, parsed, deployments):
                pass
        except Refusal as refusal:
            call.end(refusal.outcome, refusal.status)
            raise
        except asyncio.CancelledError:
            call.end("cancelled" if request.connection.transport.is_closing() else "interrupted")
            raise
        finally:
            call.end("error", 500)

    async def _route(self, parsed: ModelRequest) -> Sequence[Deployment]:
        upstreams, model, format = self._upstreams, parsed.model, parsed.format.name
        deployments = upstreams.listing(model, format)
        if deployments:
            # A model named in the settings is known before its server's slots are.
            unheard = [
                server for deployment in deployments if not (server := upstreams.servers[deployment.upstream]).up
            ]
            if not unheard:
                return deployments
            await upstreams.ask(unheard)
        elif self._admission.peers_serve(model, format):
            return ()
        elif upstreams.worth_asking():
            await upstreams.ask()
        deployments = upstreams.listing(model, format) or upstreams.fallback(model, format)
        if not deployments and any(not server.up and not server.models for server in upstreams.servers.values()):
            message = f"No server that is up serves the model {model!r}, and some are down."
            raise Refusal(503, "upstream_unreachable", message, outcome="error")
        return deployments

    async def _attempt(
        self,
        request: Request,
        caller: Caller,
        call: MeteredCall,
        parsed: ModelRequest,
        deployments: Sequence[Deployment],
    ) -> bool:
        """Wait for a turn and relay the call. Return False if it reached nobody and can go elsewhere."""
        ask = Ask(parsed.model, parsed.format.name, deployments, request.body, call.arrived_at)
        turn: Ticket | Forward | None = self._admission.admit_at_once(caller, ask)
        if turn is None:
            call.note()
            turn = await self._admission.admit(caller, ask)
        # A long stream need not keep a long prompt in memory.
        del ask
        try:
            if isinstance(turn, Ticket):
                await self._send(request, call, parsed, turn)
            else:
                await self._forward(request, call, parsed.format, turn)
        except Unreachable:
            call.take_back()
            if turn.reroute():
                return False
            raise
        finally:
            # A ticket is finished with its call's events, when the call ends.
            if isinstance(turn, Forward):
                turn.finish()
        return True

    async def _send(self, request: Request, call: MeteredCall, parsed: ModelRequest, ticket: Ticket) -> None:
        server = self._upstreams.servers[ticket.deployment.upstream]
        call.aim(ticket.deployment, server, ticket)
        if ticket.queued_s > DISK_CHECK_STALE_S and not self._books.recorder.has_room():
            raise disk_full()
        relay = Relay(request, server.destination, parsed.format.dialect, call)
        await relay.run(server.target(request.target), parsed.body, streamed=parsed.streamed)

    async def _forward(self, request: Request, call: MeteredCall, format: Format, forward: Forward) -> None:
        if forward.url not in self.peers:
            self.peers[forward.url] = Origin(forward.url, connect_timeout_s=PEER_CONNECT_TIMEOUT_S)
        headers = header_lines(forward.headers.items())
        peer = Destination("another node", self.peers[forward.url], headers, None, PEER_STALL_TIMEOUT_S, inf)
        relay = Relay(request, peer, format.dialect)
        call.hand_over()
        try:
            await relay.run(request.target, request.body, streamed=True)
        finally:
            if not relay.sent:
                call.take_back()

    async def _count_tokens(self, request: Request, caller: Caller, format: Format) -> None:
        parsed = _parse(request, format)
        deployments = await self._route(parsed)
        if not deployments:
            raise Refusal(404, "model_not_found", f"No server of this node serves the model {parsed.model!r}.")
        self._admission.check_data_rule(caller, deployments[0])
        server = self._upstreams.servers[deployments[0].upstream]
        await Relay(request, server.destination, format.dialect).run(server.target(request.target), request.body)


def _parse(request: Request, format: Format) -> ModelRequest:
    if request.fault:
        raise request.fault
    if request.headers.get(b"content-encoding", b"identity") != b"identity":
        raise Refusal(
            415, "invalid_request", "A compressed request cannot be metered. Send it without Content-Encoding."
        )
    try:
        return parse_request(format, request.body)
    except BadRequest as error:
        raise Refusal(400, "invalid_request", str(error)) from None


def _stopping() -> Refusal:
    return Refusal(503, "proxy_stopping", "The proxy is stopping.")


def _refuse(request: Request, refusal: Refusal) -> None:
    if request.state != "unanswered":
        return
    headers = b"content-type: application/json\r\n"
    if refusal.retry_after_s is not None:
        headers += b"retry-after: %d\r\n" % refusal.retry_after_s
    request.respond(
        refusal.status, error_body(_dialect(request), refusal.status, refusal.code, refusal.message), headers
    )


def _dialect(request: Request) -> Dialect:
    if request.path.startswith("/api/"):
        return "ollama"
    anthropic = request.path.startswith("/v1/messages") or b"anthropic-version" in request.headers
    return "anthropic" if anthropic else "openai"
