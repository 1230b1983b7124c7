"""Who asks for an operation over HTTP, and what tells their request from any other."""

import hmac
from dataclasses import dataclass, field

import msgspec

from fleetmeter_core.policy import Holder


@dataclass(frozen=True)
class Caller:
    holder: Holder
    # Of the key that the request came with. It is empty until the first key exists.
    secret: bytes = field(repr=False)
    # The operation and all its values.
    request: bytes
    idempotency_key: str | None

    def digest(self, *parts: object) -> str:
        """The same for the same request on any API, and not to be guessed without the caller's secret."""
        message = msgspec.json.encode([self.request, self.idempotency_key, *parts])
        return hmac.new(self.secret, message, "sha256").hexdigest()
