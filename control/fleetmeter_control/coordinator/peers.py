"""What each proxy is told of the others: where it reaches them, and what they serve."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from fleetmeter_core.addresses import is_loopback
from fleetmeter_core.coordination import Peer, url_at

_WILDCARDS = ("0.0.0.0", "::")


class Addresses(NamedTuple):
    """The two ends of a proxy's connection to the coordinator."""

    proxy: str
    coordinator: str


class PeerList:
    """The proxies at one moment. Most askers reach them at the same addresses, which are then worked out once."""

    def __init__(self, version: str, peers: Iterable[tuple[Peer, Addresses]]) -> None:
        self.version, self._peers = version, list(peers)
        self._with_private = {own.proxy for peer, own in self._peers if is_loopback(urlsplit(peer.url).hostname or "")}
        self._by_asker: dict[Addresses, list[Peer]] = {}

    def seen_from(self, asker: Addresses) -> list[Peer]:
        if not (asker.proxy in self._with_private or is_loopback(asker.proxy)):
            asker = asker._replace(proxy="")
        if asker not in self._by_asker:
            urls = ((peer, peer_url(peer.url, own, asker)) for peer, own in self._peers)
            self._by_asker[asker] = [msgspec.structs.replace(peer, url=url) for peer, url in urls if url]
        return self._by_asker[asker]


def peer_url(url: str, own: Addresses, asker: Addresses) -> str | None:
    """Where one proxy reaches another that listens at `url`, or None if it cannot."""
    parts = urlsplit(url)
    if parts.hostname in _WILDCARDS:
        # A proxy on the coordinator's own machine is wherever the asker finds the coordinator.
        return url_at(asker.coordinator if is_loopback(own.proxy) else own.proxy, parts.port, parts.scheme)
    same_machine = own.proxy == asker.proxy or (is_loopback(own.proxy) and is_loopback(asker.proxy))
    return url if same_machine or not is_loopback(parts.hostname or "") else None
