from collections.abc import Sequence
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from fleetmeter_core.addresses import is_loopback, locality_of
from fleetmeter_core.events.fields import Gpus, Name
from fleetmeter_core.events.traffic import LOCAL_PROVIDER, Locality
from fleetmeter_core.settings.section import Section

Seconds = Annotated[float, Meta(gt=0, le=7 * 86_400)]
FormatName = Literal["chat", "completions", "responses", "messages", "embeddings", "rerank", "ollama"]


class Upstream(Section, kw_only=True, frozen=True):
    """A model server."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    # With or without /v1.
    url: str
    # Without these two the server is asked for its models, and its kind decides the formats.
    models: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    formats: Annotated[tuple[FormatName, ...], Meta(min_length=1)] | None = None
    locality: Locality | None = None
    provider: Name | None = None
    # The environment variable that holds the server's key, and a label for that key.
    api_key_env: Name | None = None
    credential: Name | None = None
    # Certificates to trust in place of the system's.
    ca_file: str | None = None
    node: Name | None = None
    slots: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    # How many of its node's GPUs it runs on. Without it, it shares those that no other server has.
    gpus: Gpus | None = None
    hardware: Name | None = None
    quantization: Name | None = None
    queue_timeout_s: Seconds | None = None
    connect_timeout_s: Seconds = 10
    # How long a server may be silent. An unstreamed reply is silent to its end, and the SDKs wait this long for one.
    stall_timeout_s: Seconds = 600
    call_timeout_s: Seconds = 3600

    def __post_init__(self) -> None:
        _check_url(self.url)

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def is_local(self) -> bool:
        return (self.locality or locality_of(self.host)) == "local"

    @property
    def provider_name(self) -> str:
        return self.provider or (LOCAL_PROVIDER if self.is_local else self.name)


class ProxySettings(Section, kw_only=True, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8400
    request_bytes_max: Annotated[int, Meta(ge=1024)] = 64 * 2**20
    # How long calls in flight may go on after Ctrl-C or SIGTERM. The rest are recorded as interrupted.
    shutdown_grace_s: Annotated[float, Meta(ge=0, le=3600)] = 5


def upstreams_at(urls: Sequence[str]) -> tuple[Upstream, ...]:
    """The upstreams that --upstream gives, each named after its address."""
    for url in urls:
        _check_url(url)
    return tuple(Upstream(name=urlsplit(url).netloc[:128], url=url) for url in urls)


def check_upstreams(upstreams: Sequence[Upstream]) -> None:
    names = [upstream.name for upstream in upstreams]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two upstreams are named {name!r}; give each its own name")
    hosts = {
        "localhost" if is_loopback(upstream.host) else upstream.host
        for upstream in upstreams
        if upstream.is_local and upstream.node is None
    }
    if len(hosts) > 1:
        raise ValueError(
            f"the local upstreams are on several hosts ({', '.join(sorted(hosts))}), which must not share one pool "
            "and one bill; give each [[upstream]] a `node` in fleetmeter.toml"
        )


def _check_url(url: str) -> None:
    # The message leaves the URL out where it may hold a secret.
    parts = urlsplit(url)
    if "@" in url or parts.query or parts.fragment:
        raise ValueError("an upstream's url cannot hold a password or a query; name its key with `api_key_env`")
    if parts.scheme not in ("http", "https") or not parts.hostname or not url.isascii() or len(url.split()) != 1:
        raise ValueError(f"{url!r} is not an upstream's url; write it like http://127.0.0.1:8080")
    if parts.port == 0:
        raise ValueError(f"{url!r} names no port that a server can listen on")
