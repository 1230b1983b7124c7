"""Reads a Prometheus endpoint."""

import contextlib
import http.client
import math
import re
import ssl
from collections.abc import Iterable
from functools import cache
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

TIMEOUT_S = 3
BODY_BYTES_MAX = 8 * 2**20
LINES_MAX = 4096


def scrape(url: str, names: Iterable[str], *, key: str | None = None, ca_file: str | None = None) -> list[Sample]:
    """Those metrics from the server's /metrics, or none if it has no such page. Raises OSError if it is down.

    It follows no redirect and uses no HTTP proxy, so only the named host is ever asked.
    """
    parts = urlsplit(url)
    path = parts.path.rstrip("/").removesuffix("/v1").removesuffix("/metrics") + "/metrics"
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=TIMEOUT_S, context=_trust(ca_file))
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=TIMEOUT_S)
    )
    try:
        with contextlib.closing(connection):
            connection.request("GET", path, headers={"authorization": f"Bearer {key}"} if key else {})
            answer = connection.getresponse()
            return parse(answer.read(BODY_BYTES_MAX), names) if answer.status == 200 else []
    except http.client.HTTPException, ValueError:
        # Such an error may quote the key, so it goes no further.
        return []


def parse(text: bytes, names: Iterable[str]) -> list[Sample]:
    # Parsing all of vLLM's histograms would keep the interpreter from the proxy's streams for tens of milliseconds.
    wanted = re.compile(rb"\n((?:%b)[{ ][^\n]*)(?=\n)" % "|".join(names).encode())
    samples: list[Sample] = []
    for line in wanted.findall(b"\n" + text)[:LINES_MAX]:
        with contextlib.suppress(ValueError, IndexError):
            samples += (sample for family in text_string_to_metric_families(line.decode()) for sample in family.samples)
    return [sample for sample in samples if 0 <= sample.value < math.inf]


@cache
def _trust(ca_file: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)
