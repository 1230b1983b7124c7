"""What there is to sample, and whose node it is."""

import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from urllib.parse import urlsplit

import msgspec

from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.events.fields import Event
from fleetmeter_core.events.samples import GpuSample, ServerSample
from fleetmeter_core.settings import Settings
from fleetmeter_producers.sampler.dcgm import read_dcgm
from fleetmeter_producers.sampler.gpus import gpu_figures
from fleetmeter_producers.sampler.nvml import nvml
from fleetmeter_producers.sampler.servers import read_server, server_figures
from fleetmeter_producers.sampler.windows import Read, Window

NVML = "nvml"
# NVML's utilization is that of the last second at most, so a longer pause would miss work.
NVML_PERIOD_S = 1
SCRAPE_PERIOD_S = 5

_FIGURES: dict[type[Event], Callable[[Window], dict[str, object]]] = {
    GpuSample: gpu_figures,
    ServerSample: server_figures,
}


@dataclass(frozen=True)
class Source:
    """Two are equal if a reload of the settings changed nothing about them."""

    node: str
    event: type[Event]
    # What it reads: the library, a URL or an upstream.
    target: str
    period_s: float
    interval_s: float
    open: Callable[[], AbstractContextManager[Read]] = field(compare=False)
    # How the log names it if it gives nothing. Only one that the user asked for is worth a line.
    named_as: str | None = None

    def sample(self, window: Window) -> Event | None:
        """None if a figure is absurd, which the worker would only reject."""
        started_at, ended_at = (datetime.fromtimestamp(time_s, UTC) for time_s in (window.start_s, window.end_s))
        fields = {"node": self.node, "started_at": started_at, "ended_at": ended_at, **window.names}
        try:
            return msgspec.convert(fields | _FIGURES[self.event](window), self.event)
        except msgspec.ValidationError:
            return None


def sources(settings: Settings, *, is_on_node: bool = False) -> list[Source]:
    """With `is_on_node`, this machine's cards are the node's even if no server on it is named."""
    if not settings.sampler.enabled:
        return []
    interval_s = settings.sampler.interval_s
    scraped = partial(Source, period_s=min(SCRAPE_PERIOD_S, interval_s), interval_s=interval_s)
    local = [upstream for upstream in settings.upstream if upstream.is_local]
    found = [
        scraped(each.node or settings.node, ServerSample, repr(each), open=_stateless(partial(read_server, each)))
        for each in local
    ]
    own_node = node_of_own_cards(settings, is_this_machine) or (settings.node if is_on_node else None)
    for exporter in settings.sampler.dcgm:
        url, host = exporter.url, urlsplit(exporter.url).hostname or ""
        beside = own_node if is_loopback(host) else next((each.node for each in local if each.host == host), None)
        node, read = exporter.node or beside or settings.node, partial(read_dcgm, url)
        found.append(scraped(node, GpuSample, url, open=_stateless(read), named_as=f"The DCGM exporter {url}"))
    if own_node and not any(source.event is GpuSample and source.node == own_node for source in found):
        driver = "NVIDIA's driver" if is_on_node else None
        found.append(Source(own_node, GpuSample, NVML, min(NVML_PERIOD_S, interval_s), interval_s, nvml, driver))
    return found


def _stateless(read: Read) -> Callable[[], AbstractContextManager[Read]]:
    return lambda: nullcontext(read)


def node_of_own_cards(settings: Settings, is_here: Callable[[str], bool]) -> str | None:
    """The node whose calls run on this machine. A laptop's own card must not be booked to the server that it calls."""
    nodes = {
        upstream.node or settings.node
        for upstream in settings.upstream
        if upstream.is_local and (upstream.node == settings.node or is_here(upstream.host))
    }
    return settings.node if settings.node in nodes else nodes.pop() if len(nodes) == 1 else None


def is_this_machine(host: str) -> bool:
    """Only one of the machine's own addresses can be bound. Nothing is sent."""
    if is_loopback(host):
        return True
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as unused:
            unused.bind(address)
    except OSError, UnicodeError:
        return False
    return True
