"""The fleet's models, in the shapes that the three SDKs read. What a server says of its own models passes too."""

from collections.abc import Sequence
from urllib.parse import unquote

import msgspec

from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission import FleetModel
from fleetmeter_producers.proxy.discovery import Json
from fleetmeter_producers.proxy.upstreams import Upstreams

_ONE_MODEL = "/v1/models/"


def is_model_list(path: str) -> bool:
    return path in ("/v1/models", "/api/tags") or path.startswith(_ONE_MODEL)


def render(path: str, models: Sequence[FleetModel], upstreams: Upstreams) -> bytes:
    findings = [server.findings for server in upstreams.servers.values()]
    if path == "/api/tags":
        tags = {name: tag for each in findings for name, tag in each.tags.items()}
        names = dict.fromkeys(model.model for model in models if "ollama" in model.formats)
        return msgspec.json.encode({"models": [{"name": name, "model": name} | tags.get(name, {}) for name in names]})
    said = {name: entry for each in findings for name, entry in each.models.items()}
    entries = {model.model: _entry(model, said.get(model.model, {})) for model in models}
    if path == "/v1/models":
        return msgspec.json.encode({"object": "list", "data": list(entries.values()), "has_more": False})
    name = unquote(path.removeprefix(_ONE_MODEL))
    if entry := entries.get(name) or entries.get(f"{name}:latest"):
        return msgspec.json.encode(entry)
    raise Refusal(404, "model_not_found", f"No node serves the model {name!r}.")


def _entry(model: FleetModel, said: Json) -> Json:
    openai = {"id": model.model, "object": "model", "created": 0, "owned_by": model.provider}
    anthropic = {"type": "model", "display_name": model.model, "created_at": "1970-01-01T00:00:00Z"}
    fleet = {"nodes": model.nodes, "capabilities": model.capabilities, "context_window": model.context_window}
    return openai | anthropic | said | fleet
