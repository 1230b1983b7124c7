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
    return b"".join([b"%b: %b\r\n" % header for header in headers])


def add_header(headers: Headers, name: bytes, value: bytes) -> None:
    name, value = name.lower(), value.rstrip()
    headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value
