"""The ways in which one attempt at a call fails."""

from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.http.client import reason
from fleetmeter_producers.wire.errors import error_message


class AttemptFailed(Refusal):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message, outcome="error")

    @property
    def is_servers_fault(self) -> bool:
        """Whether another server might do better. A 401 is about the proxy's key, since the client's stays behind."""
        return self.status in (401, 429) or self.status >= 500


class Unreachable(AttemptFailed):
    """Nothing was sent."""

    def __init__(self, name: str, error: OSError) -> None:
        super().__init__(502, "upstream_unreachable", f"Cannot reach {name}: {reason(error)}.")


class ServerError(AttemptFailed):
    """The server's own answer, which the client gets as it is."""

    def __init__(self, status: int, headers: bytes, body: bytes) -> None:
        super().__init__(status, "upstream_error", error_message(body))
        self.headers, self.body = headers, body
