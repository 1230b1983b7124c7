"""Errors in each dialect: how to write the proxy's own, and what a server's mean."""

import contextlib
import re
from datetime import datetime
from email.utils import parsedate_to_datetime

import msgspec

from fleetmeter_producers.wire.formats import Dialect
from fleetmeter_producers.wire.reply import member

RETRY_AFTER_MAX_S = 86_400
_QUOTED_BYTES_MAX = 1000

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
# The status that each of these errors has when it comes before the reply has begun.
_PUSHBACK_STATUSES = {
    "rate_limit_exceeded": 429,
    "slow_down": 429,
    "server_is_overloaded": 503,
    "rate_limit_error": 429,
    "overloaded_error": 529,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}
_PUSHBACK_CODE = re.compile(r"429|5[0-9][0-9]")
_OUT_OF_MONEY = re.compile(
    rb'"(?:insufficient_quota|credit_balance_exhausted|\w+_(?:spend|usage)_limit_(?:exceeded|reached))"'
)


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


def error_message(body: bytes) -> str:
    """What a server's error says, in any of the dialects, or the start of it if it is in none."""
    with contextlib.suppress(ValueError, RecursionError):
        document = msgspec.json.decode(body)
        error = member(document, "error") or document
        if isinstance(message := member(error, "message") or member(error, "detail") or error, str):
            return message
    return body[:_QUOTED_BYTES_MAX].decode(errors="replace")


def error_in(body: bytes) -> object:
    """An error that has no top-level `error`: Gemini puts it in a list, and SGLang sends it bare."""
    with contextlib.suppress(ValueError, RecursionError):
        document = msgspec.json.decode(body)
        if type(document) is list and document:
            return member(document[0], "error")
        if member(document, "object") == "error":
            return document
    return None


def error_document(error: object) -> bytes:
    """The body of an error that came after a 200, for a status of its own."""
    try:
        return msgspec.json.encode({"error": error})
    except ValueError, RecursionError:
        return b'{"error":{"message":"The server failed."}}'


def is_out_of_money(body: bytes) -> bool:
    """Whether a 429 says that the account is spent, in OpenAI's words or Anthropic's."""
    return _OUT_OF_MONEY.search(body) is not None


def pushback_status(error: object) -> int | None:
    """The status that an error in a stream stands for, if it says that the server is too busy or has failed."""
    # vLLM, SGLang and llama.cpp give the status itself as the code, and Azure gives it as text.
    names = [member(error, field) for field in ("code", "status", "type")]
    for name in names:
        if type(name) in (int, str) and _PUSHBACK_CODE.fullmatch(str(name)):
            return int(name)
    for name in names:
        if isinstance(name, str) and name in _PUSHBACK_STATUSES:
            return _PUSHBACK_STATUSES[name]
    return None


def retry_after_s(headers: dict[bytes, bytes], now: datetime) -> float | None:
    after = headers.get(b"retry-after", b"")
    waits_s = []
    with contextlib.suppress(ValueError):
        waits_s.append(float(headers.get(b"retry-after-ms", b"")) / 1000)
    with contextlib.suppress(ValueError):
        waits_s.append(float(after))
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        waits_s.append((parsedate_to_datetime(after.decode()) - now).total_seconds())
    return next((min(wait_s, RETRY_AFTER_MAX_S) for wait_s in waits_s if wait_s >= 0), None)
