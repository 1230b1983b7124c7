"""Errors in each dialect: how to write the proxy's own, and what a server's mean."""

from datetime import datetime
from email.utils import parsedate_to_datetime

import msgspec

from fleetmeter_producers.wire.formats import Dialect

RETRY_AFTER_MAX_S = 86_400

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def error_body(dialect: Dialect, status: int, code: str, message: str) -> bytes:
    if dialect == "ollama":
        return msgspec.json.encode({"error": message})
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    if dialect == "anthropic":
        return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": message}})
    return msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": code}})


def error_event(dialect: Dialect, status: int, code: str, message: str) -> bytes:
    """The same error for a stream that has begun."""
    frames = {"openai": b"data: %b\n\n", "anthropic": b"event: error\ndata: %b\n\n", "ollama": b"%b\n"}
    return frames[dialect] % error_body(dialect, status, code, message)


def is_out_of_money(body: bytes) -> bool:
    """Whether a 429 says that the account is spent, in OpenAI's words or Anthropic's."""
    return b'"insufficient_quota"' in body or b'"enforced_spend_limit_reached"' in body


def retry_after_s(headers: dict[bytes, bytes], now: datetime) -> float | None:
    text = headers.get(b"retry-after", b"").decode("latin-1")
    readings = (
        lambda: float(headers.get(b"retry-after-ms", b"")) / 1000,
        lambda: float(text),
        lambda: (parsedate_to_datetime(text) - now).total_seconds(),
    )
    for read in readings:
        try:
            seconds: float = read()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, OverflowError):
            continue
        if seconds >= 0:
            return min(seconds, RETRY_AFTER_MAX_S)
    return None
