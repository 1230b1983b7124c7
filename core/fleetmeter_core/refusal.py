from fleetmeter_core.events.traffic import Outcome


class Refusal(Exception):
    """A request may not go ahead. `message` is for the caller, and `code` is a stable name for the reason."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        outcome: Outcome = "refused",
        retry_after_s: int | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.outcome = outcome
        self.retry_after_s = retry_after_s
        self.extra_headers = headers or {}
