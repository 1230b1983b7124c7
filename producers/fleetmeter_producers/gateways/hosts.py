"""Where a call ran, from the provider and the address that its sender names."""

from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from fleetmeter_core.addresses import is_loopback, locality_of
from fleetmeter_core.events.traffic import LOCAL_PROVIDER
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.proxy import Upstream

SELF_HOSTED = frozenset((
    LOCAL_PROVIDER, "hosted_vllm", "vllm", "sglang", "ollama", "ollama_chat", "lm_studio", "llamafile", "llama.cpp",
    "triton", "xinference", "infinity",
))  # fmt: skip

# Senders spell a provider in several ways, and one price must cover them all.
_PROVIDERS = {
    **dict.fromkeys(("text-completion-openai", "custom_openai"), "openai"),
    **dict.fromkeys(("azure.ai.openai", "az.ai.openai", "azure_text"), "azure"),
    **dict.fromkeys(("azure.ai.inference", "az.ai.inference"), "azure_ai"),
    **dict.fromkeys(("aws.bedrock", "aws", "bedrock_converse"), "bedrock"),
    **dict.fromkeys(("gcp.gemini", "gcp.gen_ai", "google"), "gemini"),
    **dict.fromkeys(("gcp.vertex_ai", "vertexai", "vertex_ai_beta"), "vertex_ai"),
    **dict.fromkeys(("mistral_ai", "mistralai"), "mistral"),
    "x_ai": "xai",
    "cohere_chat": "cohere",
    "together": "together_ai",
    "fireworks": "fireworks_ai",
}
# OpenAI's SDK says "openai" whoever it calls.
_PROVIDER_AT = {
    "api.anthropic.com": "anthropic",
    "api.deepseek.com": "deepseek",
    "api.fireworks.ai": "fireworks_ai",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral",
    "api.perplexity.ai": "perplexity",
    "api.together.xyz": "together_ai",
    "api.x.ai": "xai",
    "generativelanguage.googleapis.com": "gemini",
    "openrouter.ai": "openrouter",
}
_PORTS = {"http": 80, "https": 443}


class Venue(NamedTuple):
    provider: str
    is_local: bool
    # As the settings have it.
    node: str | None
    upstream: str | None
    # Of a local server on another machine than its caller.
    host: str | None = None


class Hosts:
    def __init__(self, settings: Settings) -> None:
        self._node = settings.node
        self._nodes = {_named_server(address): node for address, node in settings.ingest.hosts.items()}
        self._upstreams = {_host_and_port(upstream.url): upstream for upstream in settings.upstream}
        self._by_model = {model: upstream for upstream in settings.upstream for model in upstream.models or ()}
        self.venue = lru_cache(1024)(self._venue)

    def _venue(self, provider: str | None, address: str | None, model: str | None) -> Venue:
        """`address` is a URL, or a host with or without its port."""
        host, port = _host_and_port(address or "")
        if upstream := self._upstreams.get((host, port)) if host else self._by_model.get(model or ""):
            return self._of_upstream(upstream)
        name = f"{host}:{port}" if port else host or None
        provider = (provider or "unknown").lower()
        node = (self._nodes.get((host, port)) or self._nodes.get((host, None))) if host else None
        if node or provider in SELF_HOSTED or (host and locality_of(host) == "local"):
            return Venue(LOCAL_PROVIDER, True, node, name, None if host in ("", "localhost") else host)
        if provider == "openai" and host.endswith(".azure.com"):
            provider = "azure"
        return Venue(_PROVIDER_AT.get(host) or _PROVIDERS.get(provider, provider), False, None, name)

    def _of_upstream(self, upstream: Upstream) -> Venue:
        node = (upstream.node or self._node) if upstream.is_local else None
        return Venue(upstream.provider_name, upstream.is_local, node, upstream.name)


def _named_server(address: str) -> tuple[str, int | None]:
    """HOST or HOST:PORT from the settings, where an IPv6 address needs no brackets."""
    return _host_and_port(f"[{address}]" if address.count(":") > 1 and "[" not in address else address)


def _host_and_port(address: str) -> tuple[str, int | None]:
    """A URL's password, path and query are left behind, since they may hold a key."""
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        host, port = parts.hostname or "", parts.port or _PORTS.get(parts.scheme)
    except ValueError:
        return "", None
    return "localhost" if is_loopback(host) else host[:255], port
