"""HTTP/1.1 as asyncio protocols over httptools.

A token goes from one socket to the other in one callback, with no task to wake. A framework's server and client
cost more for each call and each token than all of the metering does.
"""

from collections.abc import Iterable

# Names are in lower case.
Headers = dict[bytes, bytes]

HEAD_BYTES_MAX = 64 * 2**10
HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade http2-settings content-length".split()
)


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([*map(b": ".join, headers), b""])


def headers_from(pairs: list[tuple[bytes, ...]]) -> Headers:
    """The values of a name that comes more than once are joined."""
    headers = {name.lower(): value.rstrip() for name, value in pairs}
    if len(headers) == len(pairs):
        return headers
    repeated: dict[bytes, list[bytes]] = {name: [] for name in headers}
    for name, value in pairs:
        repeated[name.lower()].append(value.rstrip())
    return {name: b", ".join(each) for name, each in repeated.items()}
