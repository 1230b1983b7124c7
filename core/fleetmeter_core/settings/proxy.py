import re
from collections.abc import Sequence
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from fleetmeter_core.addresses import is_loopback, locality_of
from fleetmeter_core.events.fields import Gpus, Name
from fleetmeter_core.events.traffic import LOCAL_PROVIDER, Locality
from fleetmeter_core.settings.listener import ListenerSettings
from fleetmeter_core.settings.section import Section

Seconds = Annotated[float, Meta(gt=0, le=7 * 86_400)]
FormatName = Literal[
    "chat", "completions", "responses", "messages", "embeddings", "rerank", "score", "audio",
    "ollama", "vllm", "sglang", "invocations",
]  # fmt: skip
HeaderName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z")]

_AZURE_HOST = re.compile(r".+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)")
# The proxy writes these itself, and a second copy would garble the request.
_FRAMING_HEADERS = {"host", "content-length", "transfer-encoding", "connection", "accept-encoding"}


class Upstream(Section, kw_only=True, frozen=True):
    """A model server."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    # With or without /v1.
    url: str
    # Without these two the server is asked for its models, and its kind decides the formats.
    models: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    formats: Annotated[tuple[FormatName, ...], Meta(min_length=1)] | None = None
    # Further paths to let through. The proxy has no parser for them, so they are metered by time.
    timed_paths: tuple[Annotated[str, Meta(pattern=r"^(/[\w:~-][\w.:~-]*)+\Z", max_length=256)], ...] = ()
    locality: Locality | None = None
    provider: Name | None = None
    # The environment variable that holds the server's key, and a label for that key.
    api_key_env: Name | None = None
    credential: Name | None = None
    # Sent with every request: as written, and from the environment variables that are named.
    headers: dict[HeaderName, Annotated[str, Meta(pattern=r"^[ -~]*\Z")]] = {}  # noqa: RUF012
    headers_env: dict[HeaderName, Name] = {}  # noqa: RUF012
    # Azure OpenAI's dated API, which has the model in the path as a deployment.
    api_version: Annotated[str, Meta(pattern=r"^[\w.-]+\Z")] | None = None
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
    # How long a remote call is read on for its usage after its client has left. Without it, as long as any call.
    hang_up_timeout_s: Annotated[float, Meta(ge=0, le=7 * 86_400)] | None = None

    def __post_init__(self) -> None:
        _check_url(self.url)
        if own := _FRAMING_HEADERS.intersection(map(str.lower, (*self.headers, *self.headers_env))):
            raise ValueError(f"the proxy sets the header {min(own)!r} itself")

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def is_local(self) -> bool:
        return (self.locality or locality_of(self.host)) == "local"

    @property
    def provider_name(self) -> str:
        return self.provider or (LOCAL_PROVIDER if self.is_local else self.name)

    @property
    def is_anthropic(self) -> bool:
        return self.host == "api.anthropic.com" or self.provider_name == "anthropic" or self.formats == ("messages",)

    @property
    def is_azure(self) -> bool:
        return bool(self.api_version or self.provider_name == "azure" or _AZURE_HOST.fullmatch(self.host))


class ProxySettings(ListenerSettings, kw_only=True, frozen=True):
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8400
    request_bytes_max: Annotated[int, Meta(ge=1024)] = 64 * 2**20
    # The bodies of all requests whose replies have not begun, and one tenant's part of that.
    held_bytes_max: Annotated[int, Meta(ge=1024)] = 2**30
    tenant_held_percent: Annotated[int, Meta(ge=1, le=100)] = 50
    # A stream that is silent for this long gets a keep-alive. Load balancers cut one after 30 or 60 s.
    keep_alive_s: Seconds = 25
    # How long new calls are still taken after /readyz begins to fail, if a load balancer watches that.
    shutdown_notice_s: Annotated[float, Meta(ge=0, le=3600)] = 10
    # How long calls in flight may go on after Ctrl-C or SIGTERM. The rest are recorded as interrupted.
    shutdown_grace_s: Annotated[float, Meta(ge=0, le=86_400)] = 3600


def upstreams_at(urls: Sequence[str], slots: int | None = None) -> tuple[Upstream, ...]:
    """The upstreams that --upstream gives, each named after its address."""
    for url in urls:
        _check_url(url)
    return tuple(Upstream(name=urlsplit(url).netloc[:128], url=url, slots=slots) for url in urls)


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
