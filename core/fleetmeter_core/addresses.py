"""What an address says about where a server is. Names are judged as written, and never looked up."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from fleetmeter_core.events.traffic import Locality

_LOCAL_NETWORKS = tuple(
    ip_network(network)
    for network in ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "::1", "fc00::/7")
)
_LOCAL_SUFFIXES = (".local", ".internal", ".localhost")


def locality_of(host: str) -> Locality:
    address = _address(host)
    if address is not None:
        return "local" if any(address in network for network in _LOCAL_NETWORKS) else "remote"
    name = _name(host)
    return "local" if "." not in name or name.endswith(_LOCAL_SUFFIXES) else "remote"


def is_loopback(host: str) -> bool:
    address = _address(host)
    return _name(host) == "localhost" if address is None else address.is_loopback


def _name(host: str) -> str:
    return host.lower().removesuffix(".")


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return None
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address
