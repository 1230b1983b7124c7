"""This proxy's model servers: what each offers, and which of them a name leads to."""

import asyncio
import errno
import logging
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple, get_args

import msgspec

from fleetmeter_core.coordination import ServerStatus
from fleetmeter_core.deployments import Deployment
from fleetmeter_core.events.fields import GPUS_MAX
from fleetmeter_core.events.traffic import UNNAMED_MODEL, Call, Locality
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.proxy import FormatName, Upstream
from fleetmeter_producers.proxy.discovery import SLOTS_MAX, Findings, discover
from fleetmeter_producers.proxy.endpoint import Endpoint
from fleetmeter_producers.proxy.health import Health
from fleetmeter_producers.proxy.http.client import reason
from fleetmeter_producers.proxy.prompts import RecentPrompts
from fleetmeter_producers.proxy.relay import Watch

DISCOVERY_TIMEOUT_S = 5
# "silent" is a local server that has calls and sends nothing, which may be prefill and may be a freeze.
ASK_AGAIN_S = {"down": 2, "silent": 2, "local": 10, "remote": 600}
ASK_INTERVAL_MIN_S = 1
OLLAMA_CLOUD_PROVIDER = "ollama"

log = logging.getLogger(__name__)

_ALL_FORMATS = frozenset(get_args(FormatName))
_OPENAI_FORMATS = frozenset({"chat", "completions", "responses", "embeddings", "audio"})
_FORMATS = {
    "llama.cpp": _OPENAI_FORMATS | {"messages", "rerank"},
    "ollama": _OPENAI_FORMATS | {"messages", "ollama"},
    "vllm": _ALL_FORMATS - {"ollama", "sglang"},
    "sglang": _ALL_FORMATS - {"vllm"},
    "tgi": _OPENAI_FORMATS | {"invocations"},
    "api.anthropic.com": frozenset({"messages", "chat"}),
    "api.openai.com": _OPENAI_FORMATS,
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
    def __init__(
        self, upstream: Upstream, settings: Settings, on_change: Callable[[], None], before: Server | None = None
    ) -> None:
        """`before` is the same server under the last settings. What is known of it carries over."""
        beside = (
            other for other in settings.upstream if (other.node or settings.node) == (upstream.node or settings.node)
        )
        self._assigned_gpus = min(sum(other.gpus or 0 for other in beside if other.is_local), GPUS_MAX) or None
        self.upstream = upstream
        self.findings: Findings = before.findings if before else Findings()
        self.health: Health = before.health if before else Health(on_change)
        self.prompts: RecentPrompts = before.prompts if before else RecentPrompts()
        self.models: dict[str, Deployment] = {}
        self.reports_cache_hits = False
        # None until a stream has shown it.
        self.takes_stream_options: bool | None = None
        self._watch: Watch = before._watch if before else Watch()
        endpoint = Endpoint(upstream, self._watch)
        self.destination, self.target = endpoint.destination, endpoint.target
        self._template = Deployment(
            upstream=upstream.name,
            node=upstream.node or settings.node,
            provider=upstream.provider_name,
            model=UNNAMED_MODEL,
            formats=_ALL_FORMATS,
            credential=None if upstream.is_local else endpoint.credential,
            slots=upstream.slots,
            queue_timeout_s=upstream.queue_timeout_s or settings.pool.queue_timeout_s,
            call_timeout_s=upstream.call_timeout_s,
        )
        self._pool = settings.pool
        self._asking: asyncio.Task[None] | None = None
        self._asked_at = self._may_ask_at = -float(ASK_AGAIN_S["remote"])
        self._list_deployments()

    @property
    def up(self) -> bool | None:
        return self.health.up

    @property
    def has_calls(self) -> bool:
        return bool(self._watch.relays)

    def status(self) -> ServerStatus:
        slots = [self._pool.slots_of(each) or 0 for each in self.models.values() if self._runs(each)]
        has_slots_by_model = self.findings.kind == "ollama" and not self.upstream.slots
        return ServerStatus(
            node=self._template.node,
            upstream=self.upstream.name,
            kind=self.findings.kind,
            state=self.health.state,
            slots=min(sum(slots) if has_slots_by_model else max(slots, default=0), SLOTS_MAX) or self.upstream.slots,
        )

    def deployment(self, model: str, listed_as: Sequence[str] = ()) -> Deployment:
        upstream, findings = self.upstream, self.findings
        formats = upstream.formats or _FORMATS.get(findings.kind) or _FORMATS.get(upstream.host, _ALL_FORMATS)
        aliases = (alias for name in listed_as or (model,) for alias in (name, *findings.aliases(name)))
        deployment = msgspec.structs.replace(
            self._template,
            model=model,
            formats=frozenset((*formats, *upstream.timed_paths)),
            listed_as=() if list(listed_as) == [model] else tuple(listed_as),
            aliases=tuple(alias for alias in aliases if alias != model),
            server_kind=None if findings.kind == "other" else findings.kind,
            capabilities=findings.capabilities(model),
            server_slots=findings.server_slots,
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
            if call.model != deployment.model and not deployment.is_local:
                call.requested_model = deployment.model
        setup = self._setups.get(call.model) or self._setup(deployment)
        call.locality, call.slots, call.hardware, call.quantization, call.server_gpus, call.assigned_gpus = setup

    def note_failure(self, *, unreachable: bool) -> None:
        self.health.note_failure(unreachable=unreachable)
        if unreachable:
            self.ask()

    def ask(self) -> asyncio.Task[None] | None:
        """Begin to ask the server what it serves, unless it was asked a moment ago."""
        return self._check() if monotonic() >= self._may_ask_at else self._asking

    def tend(self) -> None:
        self.destination.origin.close_idle()
        now, state = monotonic(), "down" if not self.up else "local" if self.upstream.is_local else "remote"
        if state == "local" and self.has_calls and not self._heard_since(now - ASK_AGAIN_S["silent"]):
            state = "silent"
        if now >= self._asked_at + ASK_AGAIN_S[state]:
            self._check()

    def close(self) -> None:
        self.destination.origin.close_idle(0)
        if self._asking:
            self._asking.cancel()

    def _check(self) -> asyncio.Task[None]:
        self._asking = self._asking or asyncio.create_task(self._discover())
        return self._asking

    def _heard_since(self, since: float) -> bool:
        return self.health.succeeded_at > since or self._watch.heard_since(since)

    async def _discover(self) -> None:
        began, upstream, health = monotonic(), self.upstream, self.health
        try:
            async with asyncio.timeout(DISCOVERY_TIMEOUT_S):
                self.findings = await discover(upstream, self._fetch, self.findings)
        except OSError as error:
            is_silent = isinstance(error, TimeoutError) or error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
            # A server that streams and is too busy for the check is at work.
            if not (is_silent and health.up and self._heard_since(began)):
                if health.up is not False:
                    log.warning("Cannot reach the upstream at %s: %s. Trying on.", upstream.url, reason(error))
                # A provider bills for a call that is given up, and its list of models says little about its calls.
                health.up, health.frozen = False, is_silent and upstream.is_local
        else:
            if health.up is False:
                log.info("The upstream at %s is up.", upstream.url)
                self.takes_stream_options = None
            health.up, health.frozen = True, False
            self._list_deployments()
        finally:
            self._asking, self._asked_at = None, monotonic()
            # Calls wait for the answer, so they seldom ask a server that is slow to give it.
            self._may_ask_at = self._asked_at + max(10 * (self._asked_at - began), ASK_INTERVAL_MIN_S if self.up else 0)
        health.on_change()

    async def show(self, model: str) -> Any:
        """What Ollama says of one of its models, or None. Raise OSError if it is down."""
        async with asyncio.timeout(DISCOVERY_TIMEOUT_S):
            return await self._fetch("/api/show", msgspec.json.encode({"model": model}))

    async def _fetch(self, path: str, request: bytes | None = None) -> Any:
        to = self.destination
        version = (
            b"anthropic-version: 2023-06-01\r\n"
            if self.upstream.is_anthropic and b"anthropic-version" not in to.replaced
            else b""
        )
        query = b"?limit=1000" if self.upstream.is_anthropic else b""
        status, body = await to.origin.fetch(self.target(path.encode()) + query, to.headers + version, request)
        # A server that is loading or overloaded has not lost its models.
        if status in (429, 500, 502, 503, 504, 529):
            raise ConnectionError(f"it answers {status}")
        if status in (401, 403) and path == "/v1/models" and not self.up:
            log.warning("The upstream at %s answers %d. Check its `api_key_env`.", self.upstream.url, status)
        try:
            return msgspec.json.decode(body) if status == 200 else None
        except ValueError, RecursionError:
            return None

    def _runs(self, deployment: Deployment) -> bool:
        """False for a model whose calls the server only passes on."""
        return deployment.credential == self._template.credential

    def _setup(self, deployment: Deployment) -> _Setup:
        upstream = self.upstream
        if not self._runs(deployment):
            return _Setup("remote")
        return _Setup(
            "local" if deployment.is_local else "remote",
            self._pool.slots_of(deployment),
            upstream.hardware,
            upstream.quantization or self.findings.quantization(deployment.model),
            upstream.gpus,
            self._assigned_gpus,
        )

    def _list_deployments(self) -> None:
        names_by_model: dict[str, list[str]] = {}
        for name in self.upstream.models or self.findings.models:
            names_by_model.setdefault(self.findings.base_model(name), []).append(name)
        self.models = {model: self.deployment(model, names) for model, names in names_by_model.items()}
        self._setups = {model: self._setup(deployment) for model, deployment in self.models.items()}
        self._listed_names = {
            name.lower(): deployment.model
            for deployment in self.models.values()
            for name in (*deployment.aliases, deployment.model)
        }


class Upstreams:
    def __init__(self, settings: Settings, on_change: Callable[[list[Deployment], list[ServerStatus]], None]) -> None:
        self.servers: dict[str, Server] = {}
        self._on_change = on_change
        self._by_name: dict[tuple[str, str], list[Deployment]] = {}
        # Servers of earlier settings, which may still have calls.
        self._retired: list[Server] = []
        self.adopt(self.prepare(settings))

    def prepare(self, settings: Settings) -> dict[str, Server]:
        """The servers that the settings name. Nothing changes until they are adopted."""
        known = {(server.upstream.name, server.upstream.url): server for server in self.servers.values()}
        return {
            upstream.name: Server(upstream, settings, self._index, known.get((upstream.name, upstream.url)))
            for upstream in settings.upstream
        }

    def adopt(self, servers: dict[str, Server]) -> None:
        self._retired += self.servers.values()
        self.servers = servers
        self._index()

    def tend(self) -> None:
        for server in self.servers.values():
            server.tend()
        for server in self._retired:
            server.close()
        self._retired = [server for server in self._retired if server.has_calls]

    def close(self) -> None:
        for server in (*self.servers.values(), *self._retired):
            server.close()

    def listing(self, model: str, format: str) -> Sequence[Deployment]:
        """The deployments of the servers that list this model, in the order of the settings."""
        return self._by_name.get((model, format), ())

    def serving(self, model: str, format: str) -> Sequence[Deployment]:
        """The same, if any of those servers is up."""
        deployments = self.listing(model, format)
        for deployment in deployments:
            if self.servers[deployment.upstream].health.up:
                return deployments
        return ()

    def worth_asking(self) -> bool:
        """Whether newer lists could change where an unlisted name goes, or what a model just pulled is called."""
        return len(self.servers) != 1 or any(
            not server.up or server.findings.kind in ("ollama", "vllm") for server in self.servers.values()
        )

    def fallback(self, model: str, format: str) -> Sequence[Deployment]:
        """Where a name goes that no server lists: to the only model that it can mean, or to a lone upstream."""
        servers = list(self.servers.values())
        takers = [each for server in servers for each in server.models.values() if format in each.formats]
        # With a list in the settings other names are refused, but llama.cpp's clients seldom know its model's name.
        any_name_will_do = all(
            server.findings.kind == "llama.cpp" or (server.findings.runs_one_model and not server.upstream.models)
            for server in servers
        )
        meant = {each.model for each in takers} if not model else {name for each in servers for name in each.models}
        if len(meant) == 1 and (any_name_will_do or not model):
            return takers
        if len(servers) != 1 or servers[0].upstream.models:
            return ()
        deployment = servers[0].deployment(servers[0].findings.listed_name(model) or UNNAMED_MODEL)
        return (deployment,) if format in deployment.formats else ()

    async def ask(self, servers: Sequence[Server] | None = None) -> None:
        """Wait for fresh lists, but not for that of a server which is known not to answer."""
        asked = self.servers.values() if servers is None else servers
        if asking := [task for server in asked if not server.health.frozen and (task := server.ask())]:
            await asyncio.wait(asking)

    def _index(self) -> None:
        deployments = [deployment for server in self.servers.values() for deployment in server.models.values()]
        by_alias: dict[tuple[str, str], list[Deployment]] = {}
        by_name: dict[tuple[str, str], list[Deployment]] = {}
        for deployment in deployments:
            for index, names in ((by_name, deployment.listed_names), (by_alias, deployment.aliases)):
                for key in {(name, format) for name in names for format in deployment.formats}:
                    index.setdefault(key, []).append(deployment)
        self._by_name = by_alias | by_name
        self._on_change(deployments, [server.status() for server in self.servers.values()])
