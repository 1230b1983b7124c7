"""Asks a server what it serves, and how many calls at once."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from fleetmeter_core.events import NAME_LENGTH_MAX
from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_producers.wire.reading import count, member

Json = dict[str, Any]
# Gives the JSON at a path, or None if the server has no such path. Raises OSError if the server is down.
Get = Callable[[str], Awaitable[Any]]

SLOTS_MAX = 100_000


@dataclass(frozen=True)
class Findings:
    kind: Literal["llama.cpp", "ollama", "other"] = "other"
    slots: int | None = None
    # By model, what /v1/models and Ollama's /api/tags say of it.
    models: dict[str, Json] = field(default_factory=dict)
    tags: dict[str, Json] = field(default_factory=dict)

    def context_window(self, model: str) -> int | None:
        entry = self.models.get(model)
        return count(entry, "meta", "n_ctx") or count(entry, "max_model_len") or count(entry, "max_input_tokens")

    def quantization(self, model: str) -> str | None:
        tag = self.tags.get(model) or self.tags.get(f"{model}:latest")
        return _name(member(tag, "details", "quantization_level"))

    def aliases(self, model: str) -> tuple[str, ...]:
        listed = member(self.models.get(model), "aliases")
        names = list(listed) if isinstance(listed, list) else []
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
    if upstream.is_local or owners & {"llamacpp", "library"}:
        if slots := count(await get("/props"), "total_slots"):
            return Findings("llama.cpp", min(slots, SLOTS_MAX), models)
        if isinstance(listed := member(await get("/api/tags"), "models"), list) and "llamacpp" not in owners:
            tags = _by_name(listed, "name")
            return Findings("ollama", None, models or {name: {} for name in tags}, tags)
    return Findings("llama.cpp" if "llamacpp" in owners else "other", None, models)


def _by_name(entries: Any, key: str) -> dict[str, Json]:
    return {entry[key]: entry for entry in entries if _name(member(entry, key))} if isinstance(entries, list) else {}


def _name(value: Any) -> str | None:
    return value if isinstance(value, str) and 0 < len(value) <= NAME_LENGTH_MAX else None
