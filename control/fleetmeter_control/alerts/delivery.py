"""One attempt to get notices to a receiver."""

import errno
import socket
from collections.abc import Sequence
from datetime import UTC, datetime
from html import escape
from typing import Any
lazy from textwrap import shorten

import msgspec
lazy import aiohttp
lazy from slack_sdk.models.blocks import PlainTextObject, SectionBlock
lazy from standardwebhooks import Webhook
lazy from yarl import URL

from fleetmeter_control.alerts.files import NO_ENDPOINT, Endpoint
from fleetmeter_core.addresses import is_off_limits, locality_of
from fleetmeter_core.alerts.outbox import DeliveryFailure
from fleetmeter_core.alerts.tracker import Notice
from fleetmeter_core.events.receivers import ReceiverFormat

TIMEOUT_S = 10
# Slack takes about a message a second, so a burst of alerts shares messages.
NOTICES_PER_MESSAGE: dict[ReceiverFormat, int] = {"webhook": 1, "slack": 20}

_OFF_LIMITS = "is a link-local or a metadata address, or not the plain address of one machine"
# Slack takes 3,000 characters in a block, and escaping may turn one into five.
_SLACK_LINE_MAX = 600


def url_fault(text: str) -> str | None:
    """Why alerts cannot go there. It does not repeat the URL, which may be a secret."""
    try:
        url = URL(text)
        if url.scheme not in ("http", "https") or not url.raw_host or not url.port or len(text.split()) > 1:
            raise ValueError
    except ValueError:
        return "it is not an address that begins with https:// or http://."
    return f"its host {_OFF_LIMITS}." if is_off_limits(url.raw_host) else None


def format_of(url: str) -> ReceiverFormat:
    return "slack" if URL(url).raw_host in ("hooks.slack.com", "hooks.slack-gov.com") else "webhook"


async def deliver(
    endpoint: Endpoint | None, format: ReceiverFormat, notices: Sequence[Notice]
) -> DeliveryFailure | None:
    """None if the receiver took them."""
    if endpoint is None:
        return DeliveryFailure(NO_ENDPOINT)
    headers = {"content-type": "application/json", "user-agent": "Fleetmeter"}
    if format == "slack":
        body = msgspec.json.encode(slack_message(notices))
    else:
        [notice], now = notices, datetime.now(UTC)
        body = msgspec.json.encode({"type": f"alert.{notice.event}", "timestamp": notice.at, "data": notice.alert})
        headers["webhook-id"], headers["webhook-timestamp"] = notice.id, str(int(now.timestamp()))
        headers["webhook-signature"] = Webhook(endpoint.secret).sign(notice.id, now, body)
    return await _post(URL(endpoint.url), body, headers)


def slack_message(notices: Sequence[Notice]) -> dict[str, Any]:
    """All of it is plain text, so that no tenant's or job's name can make a link or a mention."""
    lines = [escape(shorten(_line(notice), _SLACK_LINE_MAX, placeholder=" ..."), quote=False) for notice in notices]
    return {
        # What a phone's notification shows.
        "text": lines[0] + (f" And {len(lines) - 1} more." if len(lines) > 1 else ""),
        "blocks": [SectionBlock(text=PlainTextObject(text=line, emoji=False)).to_dict() for line in lines],
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _line(notice: Notice) -> str:
    alert = notice.alert
    if notice.event == "started":
        return f"{alert.severity.capitalize()}: {alert.text}"
    return f"Ended: the alert of {alert.since.astimezone(UTC):%Y-%m-%d %H:%M} UTC, which last said: {alert.text}"


async def _post(url: URL, body: bytes, headers: dict[str, str]) -> DeliveryFailure | None:
    """The answer's body is never read. The library's errors repeat the URL, so they are never passed on."""
    try:
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=checked_socket),
                timeout=aiohttp.ClientTimeout(TIMEOUT_S),
                # HTTPS_PROXY is the way out of many a company's network.
                trust_env=locality_of(url.raw_host or "") == "remote",
            ) as session,
            session.post(url, data=body, headers=headers, allow_redirects=False) as answer,
        ):
            status, retry_after = answer.status, answer.headers.get("retry-after", "")
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return DeliveryFailure(_cause(error))
    if 200 <= status < 300:
        return None
    text = f"It answered {status}{', and redirects are not followed' * (300 <= status < 400)}."
    return DeliveryFailure(text, float(retry_after) if retry_after.isdecimal() else 0, status in (400, 413, 422))


def _cause(error: Exception) -> str:
    match error:
        case TimeoutError():
            return f"It did not answer within {TIMEOUT_S} s."
        case aiohttp.ClientSSLError():
            return "Its certificate is not trusted, or it does not speak TLS."
        case aiohttp.ClientConnectorDNSError():
            return "Its host's name is not known."
        case aiohttp.ClientConnectorError():
            return f"Its host {_OFF_LIMITS}." if error.strerror == _OFF_LIMITS else "It takes no connection."
    return "It broke off, or did not answer in HTTP."


def checked_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """It sees what a name has resolved to for this very connection, so a name that changes cannot get past it."""
    family, kind, protocol, _, (host, *_) = address
    if is_off_limits(str(host)):
        raise PermissionError(errno.EPERM, _OFF_LIMITS)
    return socket.socket(family, kind, protocol)
