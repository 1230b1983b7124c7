"""What an address says about where a server is. Names are judged as written, and never looked up."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from fleetmeter_core.events.traffic import Locality

_LOCAL_NETWORKS = tuple(
    ip_network(network)
    for network in ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "::1", "fc00::/7")
)
_LOCAL_SUFFIXES = (".local", ".internal", ".localhost")
# Where a cloud hands a machine its credentials, besides the link-local addresses: AWS, Google, Alibaba, Azure, Oracle.
_METADATA_NETWORKS = tuple(
    map(ip_network, ("fd00:ec2::/32", "fd20:ce::254", "100.100.100.200", "168.63.129.16", "192.0.0.192"))
)
_METADATA_NAMES = (
    "metadata",
    "metadata.goog",
    "metadata.google.internal",
    "instance-data",
    "instance-data.ec2.internal",
)
# A gateway passes these on to the IPv4 address in their last 32 bits.
_NAT64 = ip_network("64:ff9b::/96")
# Such as 2852039166 or 0xa9.0xfe.0.1, which the system reads as an address.
_ENDS_IN_NUMBER = re.compile(r"(.*\.)?(\d+|0x[0-9a-f]*)")


def locality_of(host: str) -> Locality:
    address = _address(host)
    if address is not None:
        return "local" if any(address in network for network in _LOCAL_NETWORKS) else "remote"
    name = _name(host)
    return "local" if "." not in name or name.endswith(_LOCAL_SUFFIXES) else "remote"


def is_loopback(host: str) -> bool:
    address = _address(host)
    return _name(host) == "localhost" if address is None else address.is_loopback


def is_off_limits(host: str) -> bool:
    """Whether it is a link-local or a metadata address, names no one machine, or is an address in disguise."""
    address = _address(host)
    if address is None:
        return _name(host) in _METADATA_NAMES or _ENDS_IN_NUMBER.fullmatch(_name(host)) is not None
    if address in _NAT64:
        address = IPv4Address(int(address) % 2**32)
    is_metadata = any(address in network for network in _METADATA_NETWORKS)
    return is_metadata or address.is_link_local or address.is_multicast or address.is_unspecified


def _name(host: str) -> str:
    return host.lower().removesuffix(".")


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return None
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address
