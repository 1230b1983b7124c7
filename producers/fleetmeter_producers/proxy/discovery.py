"""Asks a server what it serves, and how many calls at once."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_producers.wire.reply import count, member

Json = dict[str, Any]
# Gives the JSON at a path, or None if the server has no such path. Raises OSError if the server is down.
Get = Callable[[str], Awaitable[Any]]

SLOTS_MAX = 100_000

# What vLLM and LM Studio call the owner of their models. LM Studio logs an error for each path that it does not have.
_OTHER_SERVERS_OWNERS = {"vllm", "organization_owner"}
_OLLAMA_DEFAULTS = re.compile(r"^(?:(?:[^/]*://)?registry\.ollama\.ai/)?(?:library/(?=[^/]*$))?|:\s*local$")
_OLLAMA_CLOUD_TAG = re.compile(r":\s*(?:[^/:]*-)?cloud$")


@dataclass(frozen=True)
class Findings:
    kind: Literal["llama.cpp", "ollama", "other"] = "other"
    slots: int | None = None
    # By model, what /v1/models and Ollama's /api/tags say of it.
    models: dict[str, Json] = field(default_factory=dict)
    tags: dict[str, Json] = field(default_factory=dict)
    ollama_version: str | None = None

    def listed_name(self, model: str) -> str:
        """The name in Ollama's list that this one means, if any does. Else the name itself."""
        if not self.tags or model in self.tags:
            return model
        wanted = _plain_ollama_name(model)
        return next((name for name in self.tags if name.lower() == wanted), model)

    def leaves_for_ollamas_cloud(self, model: str) -> bool:
        """Ollama passes on a call for any name with a cloud tag, listed or not, and for a listed stand-in."""
        if self.kind != "ollama":
            return False
        if _OLLAMA_CLOUD_TAG.search(model.strip().lower()):
            return True
        # A name that is not listed may be a stand-in's digest.
        tag = self.tags.get(self.listed_name(model))
        return any(each.get("remote_host") for each in ([tag] if tag else self.tags.values()))

    def context_window(self, model: str) -> int | None:
        entry = self.models.get(model)
        meta = member(entry, "meta")
        return count(meta, "n_ctx") or count(entry, "max_model_len") or count(entry, "max_input_tokens")

    def quantization(self, model: str) -> str | None:
        details = member(self.tags.get(self.listed_name(model)), "details")
        return _name(member(details, "quantization_level"))

    def capabilities(self, model: str) -> tuple[str, ...]:
        return tuple(_names(member(self.tags.get(self.listed_name(model)), "capabilities")))

    def aliases(self, model: str) -> tuple[str, ...]:
        names = _names(member(self.models.get(model), "aliases"))
        if self.kind == "ollama":
            names.append(model.removesuffix(":latest") if ":" in model else f"{model}:latest")
        # Anthropic lists claude-x-20250101, and answers to claude-x.
        stem, _, date = model.rpartition("-")
        if len(date) == 8 and date.isdigit():
            names.append(stem)
        return tuple(name for name in names if _name(name) and name != model)


async def discover(upstream: Upstream, get: Get) -> Findings:
    models = _by_name(member(await get("/v1/models"), "data"), "id")
    # Only a server that could be one of these two is asked for their paths.
    owners = {str(entry.get("owned_by")) for entry in models.values()}
    is_other = owners and owners <= _OTHER_SERVERS_OWNERS
    if (upstream.is_local and not is_other) or owners & {"llamacpp", "library"}:
        if slots := count(await get("/props"), "total_slots"):
            return Findings("llama.cpp", min(slots, SLOTS_MAX), models)
        if isinstance(listed := member(await get("/api/tags"), "models"), list) and "llamacpp" not in owners:
            tags = _by_name(listed, "name")
            version = _name(member(await get("/api/version"), "version"))
            return Findings("ollama", None, models or {name: {} for name in tags}, tags, version)
    return Findings("llama.cpp" if "llamacpp" in owners else "other", None, models)


def _plain_ollama_name(model: str) -> str:
    """A name as Ollama lists it, in lower case: with its tag, and without the default host and namespace."""
    name = _OLLAMA_DEFAULTS.sub("", model.strip().lower())
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _by_name(entries: Any, key: str) -> dict[str, Json]:
    return {entry[key]: entry for entry in entries if _name(member(entry, key))} if isinstance(entries, list) else {}


def _names(values: Any) -> list[str]:
    return list(filter(_name, values)) if isinstance(values, list) else []


def _name(value: Any) -> str | None:
    return value if isinstance(value, str) and 0 < len(value) <= NAME_LENGTH_MAX else None
