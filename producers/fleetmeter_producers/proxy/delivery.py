"""Gets one call to a server: a turn, an attempt, and another server if that fails before the reply has begun."""

from collections.abc import Coroutine
from math import inf
from time import monotonic
from typing import Any

from fleetmeter_producers.proxy.admission import Admission, Ask, Caller, Forward, NoServer, Ticket
from fleetmeter_producers.proxy.call import MeteredCall, disk_full
from fleetmeter_producers.proxy.client_reply import ClientReply
from fleetmeter_producers.proxy.failures import AttemptFailed, ServerError, Unreachable
from fleetmeter_producers.proxy.http import header_lines
from fleetmeter_producers.proxy.recorder import Recorder
from fleetmeter_producers.proxy.relay import Destination, Relay
from fleetmeter_producers.proxy.upstreams import Server, Upstreams

# How many servers may be sent one call. One that refused the connection was sent nothing, and does not count.
SENDS_MAX = 3
# After a longer wait the disk is checked again, since it may have filled meanwhile.
DISK_CHECK_STALE_S = 0.01
# The peer enforces its upstream's own limits. This one is for a peer whose machine has vanished.
PEER_STALL_TIMEOUT_S = 3600


class Delivery:
    __slots__ = ("_admission", "_ask", "_call", "_caller", "_recorder", "_reply", "_upstreams")

    def __init__(
        self,
        admission: Admission,
        upstreams: Upstreams,
        recorder: Recorder,
        reply: ClientReply,
        caller: Caller,
        ask: Ask,
        call: MeteredCall,
    ) -> None:
        self._admission, self._upstreams, self._recorder = admission, upstreams, recorder
        self._reply, self._caller, self._ask, self._call = reply, caller, ask, call

    async def run(self) -> None:
        """Return once the client has the whole reply. Otherwise raise the Refusal that it should get."""
        call, last_failure = self._call, None
        call.can_fail_over = self._can_fail_over
        try:
            while True:
                try:
                    turn = self._admission.admit_at_once(self._caller, self._ask) or await self._wait_for_turn()
                except NoServer:
                    if last_failure is None:
                        raise
                    # The other servers turned out to rest. Every attempt is on record already.
                    call.hand_over()
                    raise last_failure from None
                last_failure = await (self._send(turn) if isinstance(turn, Ticket) else self._forward(turn))
                if last_failure is None:
                    return
                self._ask.arrived = monotonic()
        finally:
            # The two refer to each other, and would keep the prompt until the next collection.
            call.can_fail_over = None

    async def _wait_for_turn(self) -> Ticket | Forward:
        self._call.note()
        return await self._admission.admit(self._caller, self._ask)

    async def _send(self, ticket: Ticket) -> AttemptFailed | None:
        """Return a failure after which the call should go elsewhere, and raise any other."""
        call, ask, server = self._call, self._ask, self._upstreams.servers[ticket.deployment.upstream]
        call.aim(ticket.deployment, server, ticket)
        if ticket.queued_s > DISK_CHECK_STALE_S and not self._recorder.has_room():
            raise disk_full()
        ask.note_attempt(ticket.deployment)
        try:
            if ask.request.added_usage and server.takes_stream_options is not False:
                await self._relay_with_usage(server)
            elif call.assembles_reply:
                await self._relay(server, ask.request.body_for_a_stream())
            else:
                await self._relay(server, ask.request.original)
        except AttemptFailed as failure:
            if not failure.is_servers_fault:
                raise
            if isinstance(failure, Unreachable):
                ask.sends -= 1
                call.take_back()
            if not call.was_too_large:
                server.note_failure(unreachable=isinstance(failure, Unreachable))
            if not self._can_fail_over():
                raise
            # If no attempt follows on any node, this row is the one whose id the client is given.
            call.fail_over(failure.status, is_last=not self._has_other_server())
            if self._caller.call_id:
                call.hand_over()
                raise
            return failure
        finally:
            if call.outcome == "ok":
                server.health.note_success(ticket.since)
        return None

    async def _relay_with_usage(self, server: Server) -> None:
        """A stream is asked for its usage, and asked again without that if the server does not know the option."""
        request = self._ask.request
        try:
            await self._relay(server, request.body)
            server.takes_stream_options = True
        except ServerError as error:
            is_named = b"stream_options" in error.body or b"include_usage" in error.body
            if server.takes_stream_options or not (error.status == 422 or (error.status == 400 and is_named)):
                raise
            self._call.take_back()
            await self._relay(server, request.original)
            server.takes_stream_options = False

    def _relay(self, server: Server, body: bytes) -> Coroutine[Any, Any, None]:
        request, health = self._ask.request, server.health
        relay = Relay(self._reply, server.destination, self._call, lambda: health.frozen and self._has_other_server())
        streamed = request.streamed or self._call.assembles_reply
        return relay.run(server.target(self._reply.request.target, request.model), body, streamed=streamed)

    async def _forward(self, forward: Forward) -> AttemptFailed | None:
        call, request = self._call, self._ask.request
        self._ask.note_attempt(forward.deployment)
        headers = header_lines(forward.headers(call.id, has_other_server=self._has_other_server()).items())
        peer = Destination("another node", forward.origin, headers, None, PEER_STALL_TIMEOUT_S, inf)
        relay = Relay(self._reply, peer, None, lambda: forward.is_lost() and self._has_other_server())
        self._reply.on_begin = request.forget_text
        call.hand_over()
        try:
            await relay.run(self._reply.request.target, request.original, streamed=True)
        except AttemptFailed as failure:
            if not relay.sent:
                self._ask.sends -= 1
            if not isinstance(failure, ServerError):
                forward.avoid_peer()
            if not (failure.is_servers_fault and self._can_fail_over()):
                raise
            call.take_back()
            return failure
        finally:
            self._reply.on_begin = None
            forward.finish(sent=relay.sent)
            if not relay.sent:
                call.take_back()
        return None

    def _can_fail_over(self) -> bool:
        is_wanted = not (self._reply.begun or self._reply.is_abandoned)
        # A forwarded call goes back to the proxy that it came from, which counts its attempts.
        return is_wanted and (self._caller.call_id is not None or self._has_other_server())

    def _has_other_server(self) -> bool:
        if self._caller.call_id:
            return self._caller.has_other_server
        return self._ask.sends < SENDS_MAX and self._admission.can_go_elsewhere(self._caller, self._ask)
