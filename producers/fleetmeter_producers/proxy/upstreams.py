"""This proxy's model servers: how to reach each, and what each offers."""

import asyncio
import hashlib
import logging
import os
import re
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

import msgspec

from fleetmeter_core.deployments import Deployment
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.fields import GPUS_MAX
from fleetmeter_core.events.traffic import Call, Locality
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.proxy import FormatName, Upstream
from fleetmeter_producers.proxy.discovery import Findings, discover
from fleetmeter_producers.proxy.http.client import Origin, reason
from fleetmeter_producers.proxy.prompts import RecentPrompts
from fleetmeter_producers.proxy.relay import Destination

DISCOVERY_TIMEOUT_S = 5
ASK_AGAIN_S = {"down": 2, "local": 10, "remote": 600}
ASK_INTERVAL_MIN_S = 1
UNNAMED_MODEL = "unknown"
OLLAMA_CLOUD_PROVIDER = "ollama"

log = logging.getLogger(__name__)

_ALL_FORMATS = frozenset(get_args(FormatName))
_FORMATS = {
    "llama.cpp": _ALL_FORMATS - {"ollama"},
    "ollama": _ALL_FORMATS - {"rerank"},
    "api.anthropic.com": frozenset({"messages", "chat"}),
    "api.openai.com": _ALL_FORMATS - {"messages", "ollama", "rerank"},
}


class _Setup(NamedTuple):
    """What is stored with every call for one model."""

    locality: Locality
    slots: int | None = None
    hardware: str | None = None
    quantization: str | None = None
    gpus: float | None = None
    assigned_gpus: float | None = None


class Server:
    def __init__(self, upstream: Upstream, settings: Settings, on_change: Callable[[], None]) -> None:
        beside = (
            other for other in settings.upstream if (other.node or settings.node) == (upstream.node or settings.node)
        )
        self._assigned_gpus = min(sum(other.gpus or 0 for other in beside if other.is_local), GPUS_MAX) or None
        self.upstream = upstream
        self.findings = Findings()
        self.models: dict[str, Deployment] = {}
        self.prompts = RecentPrompts()
        self.reports_cache_hits = False
        # None until it has been asked.
        self.up: bool | None = None
        key = _key(upstream)
        self.destination = _destination(upstream, key)
        label = f"{upstream.name}-{hashlib.sha256(key).hexdigest()[:8]}" if key else upstream.name
        self._template = Deployment(
            upstream=upstream.name,
            node=upstream.node or settings.node,
            provider=upstream.provider_name,
            model=UNNAMED_MODEL,
            formats=_ALL_FORMATS,
            credential=None if upstream.is_local else upstream.credential or label,
            slots=upstream.slots,
            queue_timeout_s=upstream.queue_timeout_s or settings.pool.queue_timeout_s,
            call_timeout_s=upstream.call_timeout_s,
        )
        path = urlsplit(upstream.url).path.rstrip("/")
        # A path with a version in it, such as /v1beta/openai, stands for /v1.
        self._v1 = (path if re.search(r"/v\d", path) else f"{path}/v1").encode()
        self._pool_slots = settings.pool.units // settings.pool.local_call_units if upstream.is_local else None
        self._on_change = on_change
        self._asking: asyncio.Task[None] | None = None
        self._rested_at = self._due_at = 0.0
        self._list_deployments()

    def target(self, target: bytes) -> bytes:
        return self._v1 + target[3:] if target.startswith(b"/v1/") else self._v1.removesuffix(b"/v1") + target

    def deployment(self, model: str) -> Deployment:
        upstream, findings = self.upstream, self.findings
        deployment = msgspec.structs.replace(
            self._template,
            model=model,
            formats=frozenset(
                upstream.formats or _FORMATS.get(findings.kind) or _FORMATS.get(upstream.host, _ALL_FORMATS)
            ),
            aliases=findings.aliases(model),
            capabilities=findings.capabilities(model),
            server_slots=findings.slots,
            model_slots=1 if findings.kind == "ollama" and not upstream.slots else None,
            context_window=findings.context_window(model),
        )
        if deployment.is_local and findings.leaves_for_ollamas_cloud(model):
            return msgspec.structs.replace(
                deployment,
                provider=OLLAMA_CLOUD_PROVIDER,
                credential=f"{upstream.name}-cloud",
                slots=None,
                model_slots=None,
            )
        return deployment

    def describe(self, call: Call, deployment: Deployment, model_in_reply: object) -> None:
        """Fill in what a call has from its server."""
        call.node, call.provider, call.credential = deployment.node, deployment.provider, deployment.credential
        call.model = deployment.model
        if deployment.model not in self.models and isinstance(model_in_reply, str):
            # A server may answer to a name that it does not list, which must not escape the listed model's price.
            call.model = self._listed_names.get(model_in_reply.lower(), deployment.model)
        setup = self._setups.get(call.model) or self._setup(deployment)
        call.locality, call.slots, call.hardware, call.quantization, call.server_gpus, call.assigned_gpus = setup

    def ask(self) -> asyncio.Task[None] | None:
        """Begin to ask the server what it serves, unless it was asked a moment ago."""
        if self._asking is None and monotonic() >= self._rested_at:
            self._asking = asyncio.create_task(self._discover())
        return self._asking

    def tend(self) -> None:
        self.destination.origin.close_idle()
        if monotonic() >= self._due_at:
            self.ask()

    def close(self) -> None:
        self.destination.origin.close_idle(0)
        if self._asking:
            self._asking.cancel()

    async def _discover(self) -> None:
        began, upstream = monotonic(), self.upstream
        try:
            async with asyncio.timeout(DISCOVERY_TIMEOUT_S):
                self.findings = await discover(upstream, self._fetch)
        except OSError as error:
            if self.up is not False:
                log.warning("Cannot reach the upstream at %s: %s. Trying on.", upstream.url, reason(error))
            self.up = False
        else:
            if self.up is False:
                log.info("The upstream at %s is up.", upstream.url)
            self.up = True
            self._list_deployments()
            self._on_change()
        finally:
            now = monotonic()
            self._asking = None
            # Calls wait for the answer, so a server that is slow to give it is asked seldom.
            self._rested_at = now + max(10 * (now - began), ASK_INTERVAL_MIN_S if self.up else 0)
            self._due_at = now + ASK_AGAIN_S["down" if not self.up else "local" if upstream.is_local else "remote"]

    async def show(self, model: str) -> Any:
        """What Ollama says of one of its models, or None. Raise OSError if it is down."""
        async with asyncio.timeout(DISCOVERY_TIMEOUT_S):
            return await self._fetch("/api/show", msgspec.json.encode({"model": model}))

    async def _fetch(self, path: str, request: bytes | None = None) -> Any:
        to = self.destination
        version = b"anthropic-version: 2023-06-01\r\n" if _is_anthropic(self.upstream) else b""
        query = b"?limit=1000" if version else b""
        status, body = await to.origin.fetch(self.target(path.encode()) + query, to.headers + version, request)
        # A server that is loading or overloaded has not lost its models.
        if status in (429, 500, 502, 503, 504, 529):
            raise ConnectionError(f"it answers {status}")
        if status in (401, 403) and path == "/v1/models" and not self.up:
            log.warning("The upstream at %s answers %d. Check its `api_key_env`.", self.upstream.url, status)
        try:
            return msgspec.json.decode(body) if status == 200 else None
        except (ValueError, RecursionError):
            return None

    def _setup(self, deployment: Deployment) -> _Setup:
        upstream = self.upstream
        if deployment.credential != self._template.credential:
            # The server only passes the call on.
            return _Setup("remote")
        limits = (deployment.slots or self._pool_slots, deployment.server_slots, deployment.model_slots)
        return _Setup(
            "local" if deployment.is_local else "remote",
            min(filter(None, limits), default=None),
            upstream.hardware,
            upstream.quantization or self.findings.quantization(deployment.model),
            upstream.gpus,
            self._assigned_gpus,
        )

    def _list_deployments(self) -> None:
        self.models = {model: self.deployment(model) for model in self.upstream.models or self.findings.models}
        self._setups = {model: self._setup(deployment) for model, deployment in self.models.items()}
        self._listed_names = {
            name.lower(): deployment.model
            for deployment in self.models.values()
            for name in (*deployment.aliases, deployment.model)
        }


class Upstreams:
    def __init__(self, settings: Settings, on_deployments: Callable[[Sequence[Deployment]], None]) -> None:
        self.servers = {upstream.name: Server(upstream, settings, self._index) for upstream in settings.upstream}
        self._on_deployments = on_deployments
        self._by_name: dict[tuple[str, str], list[Deployment]] = {}
        self._index()

    def listing(self, model: str, format: str) -> Sequence[Deployment]:
        """The deployments of the servers that list this model, in the order of the settings."""
        return self._by_name.get((model, format), ())

    def worth_asking(self) -> bool:
        """Whether newer lists could change where an unlisted name goes, or what a model just pulled is called."""
        return len(self.servers) != 1 or any(
            not server.up or server.findings.kind == "ollama" for server in self.servers.values()
        )

    def fallback(self, model: str, format: str) -> Sequence[Deployment]:
        """Where a name goes that no server lists. Only a lone upstream can be meant."""
        if len(self.servers) != 1:
            return ()
        (server,) = self.servers.values()
        # llama.cpp serves its one model whatever is asked for.
        if len(server.models) == 1 and (server.findings.kind == "llama.cpp" or not model):
            (deployment,) = server.models.values()
        elif server.upstream.models:
            return ()
        else:
            deployment = server.deployment(server.findings.listed_name(model) or UNNAMED_MODEL)
        return (deployment,) if format in deployment.formats else ()

    async def ask(self, servers: Sequence[Server] | None = None) -> None:
        if asking := [task for server in servers or self.servers.values() if (task := server.ask())]:
            await asyncio.wait(asking)

    def _index(self) -> None:
        deployments = [deployment for server in self.servers.values() for deployment in server.models.values()]
        by_alias: dict[tuple[str, str], list[Deployment]] = {}
        by_name: dict[tuple[str, str], list[Deployment]] = {}
        for deployment in deployments:
            for format in deployment.formats:
                by_name.setdefault((deployment.model, format), []).append(deployment)
                for alias in deployment.aliases:
                    by_alias.setdefault((alias, format), []).append(deployment)
        self._by_name = by_alias | by_name
        self._on_deployments(deployments)


def _key(upstream: Upstream) -> bytes | None:
    if upstream.api_key_env is None:
        return None
    key = os.environ.get(upstream.api_key_env, "").strip()
    if not key:
        # The setting is not quoted, since the key itself is sometimes put there.
        raise FleetmeterError(
            f"The upstream {upstream.name!r} has no key: the variable that its `api_key_env` names is not set."
        )
    if not (key.isascii() and key.isprintable()):
        raise FleetmeterError(f"The key in {upstream.api_key_env} holds a character that a header cannot.")
    return key.encode()


def _is_anthropic(upstream: Upstream) -> bool:
    return (
        upstream.host == "api.anthropic.com"
        or upstream.provider_name == "anthropic"
        or upstream.formats == ("messages",)
    )


def _destination(upstream: Upstream, key: bytes | None) -> Destination:
    try:
        origin = Origin(upstream.url, connect_timeout_s=upstream.connect_timeout_s, ca_file=upstream.ca_file)
    except OSError as error:
        raise FleetmeterError(f"Cannot read the certificates in {upstream.ca_file}: {error.strerror}.") from error
    header = b"x-api-key: %b\r\n" if _is_anthropic(upstream) else b"authorization: Bearer %b\r\n"
    name = f"the upstream {upstream.name!r}"
    return Destination(
        name, origin, header % key if key else b"", key, upstream.stall_timeout_s, upstream.call_timeout_s
    )
