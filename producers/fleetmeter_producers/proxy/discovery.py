"""Asks a server what it serves, and how many calls at once."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_producers.wire.reply import count, member

Json = dict[str, Any]
# Gives the JSON at a path, or None if the server has no such path. Raises OSError if the server is down.
Get = Callable[[str], Awaitable[Any]]

SLOTS_MAX = 100_000

# For a server that batches and does not say how many calls it runs. It is vLLM's smallest default.
BATCH_SLOTS = 256

Kind = Literal["llama.cpp", "ollama", "vllm", "sglang", "tgi", "tensorrt-llm", "other"]

# What each server calls the owner of its models. LM Studio logs an error for each path that it does not have.
_KINDS_BY_OWNER: dict[str, Kind] = {
    "vllm": "vllm",
    "vllm-frontend-rs": "vllm",
    "sglang": "sglang",
    "tensorrt_llm": "tensorrt-llm",
    "organization_owner": "other",
}
_BATCHING_KINDS = ("vllm", "sglang", "tgi", "tensorrt-llm")
_GEMINI_PREFIX = "models/"
_OLLAMA_DEFAULTS = re.compile(r"^(?:(?:[^/]*://)?registry\.ollama\.ai/)?(?:library/(?=[^/]*$))?|:\s*local$")
_OLLAMA_CLOUD_TAG = re.compile(r":\s*(?:[^/:]*-)?cloud$")


@dataclass(frozen=True)
class Findings:
    kind: Kind = "other"
    # As the server says.
    slots: int | None = None
    # By model, what /v1/models and Ollama's /api/tags say of it.
    models: dict[str, Json] = field(default_factory=dict)
    tags: dict[str, Json] = field(default_factory=dict)
    ollama_version: str | None = None

    @property
    def server_slots(self) -> int | None:
        return self.slots or (BATCH_SLOTS if self.kind in _BATCHING_KINDS else None)

    @property
    def runs_one_model(self) -> bool:
        """Whether a process of this kind has one model, so that any name it answers to is that model."""
        return self.kind == "llama.cpp" or self.kind in _BATCHING_KINDS

    def base_model(self, name: str) -> str:
        """The model whose weights and price a listed name has."""
        return self._bases.get(name, name)

    def adapter(self, name: str) -> str | None:
        """The LoRA adapter that a call for this name runs."""
        if self.kind == "sglang":
            # It takes BASE:ADAPTER, and runs the bare model for an adapter's name alone.
            _, colon, name = name.rpartition(":")
            name = name if colon else ""
        return name if name in self._adapters else None

    @cached_property
    def _adapters(self) -> dict[str, str]:
        """Each one's parent."""
        parents = {name: _name(entry.get("parent")) for name, entry in self.models.items()}
        return {name: parent for name, parent in parents.items() if parent in self.models and parent != name and parent}

    @cached_property
    def _bases(self) -> dict[str, str]:
        bases, first_names = {}, dict[str, str]()
        for name, entry in self.models.items():
            # vLLM lists each --served-model-name with the same root, and answers under the first.
            if self.kind == "vllm" and name not in self._adapters and (root := _name(entry.get("root"))):
                bases[name] = first_names.setdefault(root, name)
        return bases | {name: bases.get(parent, parent) for name, parent in self._adapters.items()}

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
        if self.kind == "sglang" and model in self._adapters:
            names.append(f"{self._adapters[model]}:{model}")
        # Anthropic lists claude-x-20250101, and answers to claude-x.
        stem, _, date = model.rpartition("-")
        if len(date) == 8 and date.isdigit():
            names.append(stem)
        return tuple(name for name in names if _name(name) and name != model)


async def discover(upstream: Upstream, get: Get, before: Findings | None = None) -> Findings:
    models = _models(await get("/v1/models"), upstream)
    owners = {str(entry.get("owned_by")) for entry in models.values()}
    kinds = {_KINDS_BY_OWNER.get(owner) for owner in owners}
    if len(kinds) == 1 and (kind := kinds.pop()):
        slots = await _sglang_slots(get, before) if kind == "sglang" else None
        return Findings(kind, slots, models)
    # Only a server that could be one of these is asked for their paths.
    if upstream.is_local or owners & {"llamacpp", "library"}:
        if slots := _slots(count(await get("/props"), "total_slots")):
            return Findings("llama.cpp", slots, models)
        if "llamacpp" in owners:
            return Findings("llama.cpp", None, models)
        if isinstance(listed := member(await get("/api/tags"), "models"), list):
            tags = _by_name(listed, "name")
            version = _name(member(await get("/api/version"), "version"))
            return Findings("ollama", None, models or {name: {} for name in tags}, tags, version)
        if member(info := await get("/info"), "router") == "text-generation-router":
            return Findings("tgi", _slots(count(info, "max_concurrent_requests")), models)
    return Findings("other", None, models)


def _models(listing: Any, upstream: Upstream) -> dict[str, Json]:
    # Together's list is a bare array.
    models = {}
    for name, entry in _by_name(listing if isinstance(listing, list) else member(listing, "data"), "id").items():
        # Gemini lists models/NAME, and is called and priced by NAME. On a local server that prefix is a folder.
        usual = name.removeprefix(_GEMINI_PREFIX)
        if usual and usual != name and (entry.get("owned_by") == "google" or not upstream.is_local):
            models[usual] = entry | {"id": usual, "aliases": [name]}
        else:
            models[name] = entry
    return models


async def _sglang_slots(get: Get, before: Findings | None) -> int | None:
    """The sum over its data-parallel ranks. An error on this one route changes nothing."""
    with contextlib.suppress(ConnectionError):
        ranks = member(await get("/v1/loads"), "loads")
        if isinstance(ranks, list) and (slots := sum(count(rank, "max_running_requests") or 0 for rank in ranks)):
            return _slots(slots)
    return before.slots if before and before.kind == "sglang" else None


def _slots(stated: int | None) -> int | None:
    return min(stated, SLOTS_MAX) if stated else None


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
