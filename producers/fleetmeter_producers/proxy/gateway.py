"""What the proxy does with a request: identify, parse, route, admit, relay and record."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from time import monotonic

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.refusal import Refusal
from fleetmeter_core.settings.proxy import ProxySettings
from fleetmeter_producers.proxy import metrics, model_lists
from fleetmeter_producers.proxy.admission import Admission, Ask, Caller
from fleetmeter_producers.proxy.call import Books, MeteredCall, disk_full
from fleetmeter_producers.proxy.client_reply import ClientReply
from fleetmeter_producers.proxy.delivery import Delivery
from fleetmeter_producers.proxy.http.server import Request
from fleetmeter_producers.proxy.paths import usual_target
from fleetmeter_producers.proxy.relay import Relay
from fleetmeter_producers.proxy.upstreams import Upstreams
from fleetmeter_producers.wire.formats import FORMATS, Format, timed_format
from fleetmeter_producers.wire.request import BadRequest, ModelRequest, parse_request

log = logging.getLogger(__name__)

# Token counting passes unmetered, to a server that takes the format on the right.
_COUNTING_PATHS = {
    "/v1/messages/count_tokens": FORMATS["/v1/messages"],
    "/v1/responses/input_tokens": FORMATS["/v1/responses"],
    **dict.fromkeys(("/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize"), FORMATS["/v1/completions"]),
}
_OK = b'{"status":"ok"}'


class Gateway:
    def __init__(self, settings: ProxySettings, admission: Admission, upstreams: Upstreams, books: Books) -> None:
        self.settings = settings
        # A stop first fails /readyz, and then takes no new call.
        self.draining = self.closed = False
        # When /readyz was last asked, if ever, and how many requests are running or waiting.
        self.watched_at: float | None = None
        self.requests = 0
        self._admission, self._upstreams, self._books = admission, upstreams, books

    async def handle(self, request: Request) -> None:
        reply = ClientReply(request)
        self.requests += 1
        try:
            await self._dispatch(request, reply)
        except Refusal as refusal:
            reply.refuse(refusal)
        except asyncio.CancelledError:
            reply.refuse(_stopping())
            raise
        except Exception:
            log.exception("The proxy failed on a request to %r.", request.path)
            reply.refuse(Refusal(500, "proxy_error", "The proxy failed on this request. Its log says why."))
        finally:
            self.requests -= 1
            reply.close()

    async def _dispatch(self, request: Request, reply: ClientReply) -> None:
        path, post, get = request.path, request.method == b"POST", request.method in (b"GET", b"HEAD")
        format, path_model = FORMATS.get(path), ""
        if format is None:
            if not self._admission.serves_format(path):
                request.target, path_model = usual_target(request.target)
                path = request.path
            format = FORMATS.get(path) or (timed_format(path) if self._admission.serves_format(path) else None)
        if post and format:
            await self._meter(reply, self._admission.identify(request.headers), format, path_model)
        elif request.fault:
            raise request.fault
        elif post and path in _COUNTING_PATHS:
            await self._count_tokens(reply, self._admission.identify(request.headers), _COUNTING_PATHS[path])
        elif post and path == "/fleet/slot":
            request.respond(200, await self._admission.serve_peer(request.headers, request.body))
        elif model_lists.answers(request.method, path):
            caller = self._admission.identify(request.headers)
            await self._upstreams.ask()
            request.respond(
                200, await model_lists.answer(path, request.body, self._admission.models(caller), self._upstreams)
            )
        # Ollama's command line asks for / before anything else.
        elif get and path == "/":
            request.respond(200, _OK)
        elif get and path == "/healthz":
            self._check_disk()
            self._admission.check_policy_known()
            self._admission.link.check_usable()
            request.respond(200, _OK)
        elif get and path == "/readyz":
            self._check_ready()
            request.respond(200, _OK)
        elif get and path == "/metrics":
            self._admission.check_monitor(request.headers)
            request.respond(200, self._books.metrics.render(), b"content-type: %b\r\n" % metrics.CONTENT_TYPE)
        else:
            message = (
                f"Fleetmeter passes on only model lists, token counts and POSTs to {', '.join(FORMATS)}. "
                "An upstream's `timed_paths` lets others through."
            )
            raise Refusal(404, "unknown_path", message)

    def _check_disk(self) -> None:
        if not self._books.recorder.has_room():
            raise disk_full()

    def _check_ready(self) -> None:
        if self.draining:
            raise _stopping()
        self.watched_at = monotonic()
        self._check_disk()
        self._admission.check_policy_known()
        if not self._admission.peers.deployments and not any(server.up for server in self._upstreams.servers.values()):
            raise Refusal(503, "upstream_unreachable", "No server of this node or of another is up.")

    async def _meter(self, reply: ClientReply, caller: Caller, format: Format, path_model: str) -> None:
        self._check_disk()
        call = MeteredCall(self._books, caller, format, reply)
        permit = None
        try:
            # A slot that a peer was promised is still honoured.
            if self.closed and not caller.lease:
                raise _stopping()
            parsed = _parse(reply.request, format, path_model)
            call.read(parsed)
            # The proxy that forwards a call keeps it alive, and needs to see the status of a failure.
            if parsed.streamed and not caller.call_id:
                reply.keep_alive(self.settings.keep_alive_s, b"x-fleetmeter-call-id: %b\r\n" % call.id.encode())
            if deployments := self._upstreams.serving(parsed.model, format.name) or await self._route(parsed):
                call.aim(deployments[0], self._upstreams.servers[deployments[0].upstream])
            ask = Ask(parsed, partial(self._deployments, parsed), call.arrived_at, call.id)
            if self._admission.is_rate_limited(caller):
                permit = await self._admission.take_permit(caller, ask)
            await Delivery(self._admission, self._upstreams, self._books.recorder, reply, caller, ask, call).run()
        except Refusal as refusal:
            call.end(refusal.outcome, refusal.status)
            raise
        except asyncio.CancelledError:
            call.end("cancelled" if reply.request.connection.transport.is_closing() else "interrupted")
            raise
        finally:
            call.end("error", 500)
            if permit:
                self._admission.rate_limits.end(permit, sent=ask.sends > 0)

    def _deployments(self, parsed: ModelRequest) -> Sequence[Deployment]:
        model, format = parsed.model, parsed.format.name
        listed = self._upstreams.listing(model, format)
        return (
            listed if listed or self._admission.peers_serve(model, format) else self._upstreams.fallback(model, format)
        )

    async def _route(self, parsed: ModelRequest) -> Sequence[Deployment]:
        """For a model that no server which is up lists. The servers are asked again, if that could change anything."""
        upstreams, model, format = self._upstreams, parsed.model, parsed.format.name
        if deployments := upstreams.listing(model, format):
            # A model named in the settings is known before its server's slots are.
            await upstreams.ask([upstreams.servers[deployment.upstream] for deployment in deployments])
        elif self._admission.peers_serve(model, format):
            return ()
        elif upstreams.worth_asking():
            await upstreams.ask()
        deployments = self._deployments(parsed)
        if not deployments and any(not server.up and not server.models for server in upstreams.servers.values()):
            message = f"No server that is up serves the model {model!r}, and some are down."
            raise Refusal(503, "upstream_unreachable", message, outcome="error")
        return deployments

    async def _count_tokens(self, reply: ClientReply, caller: Caller, format: Format) -> None:
        request = reply.request
        parsed = _parse(request, format)
        deployments = self._upstreams.serving(parsed.model, format.name) or await self._route(parsed)
        if not deployments:
            raise Refusal(404, "model_not_found", f"No server of this node serves the model {parsed.model!r}.")
        deployment = (self._admission.pools.ready(deployments) or deployments)[0]
        self._admission.check_access(caller, parsed.model, deployment)
        server = self._upstreams.servers[deployment.upstream]
        await Relay(reply, server.destination).run(server.target(request.target, parsed.model), request.body)


def _parse(request: Request, format: Format, path_model: str = "") -> ModelRequest:
    if request.fault:
        raise request.fault
    if request.headers.get(b"content-encoding", b"identity") != b"identity":
        raise Refusal(
            415, "invalid_request", "A compressed request cannot be metered. Send it without Content-Encoding."
        )
    try:
        parsed = parse_request(format, request.body, request.headers.get(b"content-type", b""), path_model)
    except BadRequest as error:
        raise Refusal(400, "invalid_request", str(error)) from None
    request.body = parsed.original
    return parsed


def _stopping() -> Refusal:
    return Refusal(503, "proxy_stopping", "The proxy is stopping.", retry_after_s=1)
