"""What clients ask about the fleet's models, in the shapes that the three SDKs read. None of it is relayed."""

from collections.abc import Sequence
from urllib.parse import unquote

import msgspec

from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_core.refusal import Refusal
from fleetmeter_producers.proxy.admission import FleetModel
from fleetmeter_producers.proxy.discovery import Json
from fleetmeter_producers.proxy.failures import Unreachable
from fleetmeter_producers.proxy.upstreams import Server, Upstreams

_ONE_MODEL = "/v1/models/"
# Not `system`, `messages` or `modelfile`, which hold the operator's own prompts and the paths of the server's files.
_SHOWN = frozenset(
    (
        *("capabilities", "details", "license", "model_info", "modified_at", "parameters"),
        *("parser", "projector_info", "renderer", "requires", "template", "thinking"),
    )
)


class _Show(msgspec.Struct):
    model: str = ""
    # The older field, which `ollama show` still uses.
    name: str = ""


def answers(method: bytes, path: str) -> bool:
    if method == b"POST":
        return path == "/api/show"
    is_list = path in ("/v1/models", "/api/tags", "/api/version") or path.startswith(_ONE_MODEL)
    return is_list and method in (b"GET", b"HEAD")


async def answer(path: str, body: bytes, models: Sequence[FleetModel], upstreams: Upstreams) -> bytes:
    """`models` are those that the caller may use."""
    servers = list(upstreams.servers.values())
    ollama_models = {model.model: model for model in models if "ollama" in model.formats}
    match path:
        case "/api/show":
            document = await _show(body, ollama_models, servers)
        case "/api/tags":
            tags = {name: tag for server in servers for name, tag in server.findings.tags.items()}
            document = {"models": [{"name": name, "model": name} | tags.get(name, {}) for name in ollama_models]}
        case "/api/version":
            document = _version(servers)
        case _:
            document = _models(path, models, servers)
    return msgspec.json.encode(document)


def _models(path: str, models: Sequence[FleetModel], servers: Sequence[Server]) -> Json:
    said = {name: entry for server in servers for name, entry in server.findings.models.items()}
    entries = {model.model: _entry(model, said.get(model.model, {})) for model in models}
    if path == "/v1/models":
        return {"object": "list", "data": list(entries.values()), "has_more": False}
    return _named(unquote(path.removeprefix(_ONE_MODEL)), entries)


async def _show(body: bytes, models: dict[str, FleetModel], servers: Sequence[Server]) -> Json:
    """None of the client's request goes on, so it can learn only of a model that it may use."""
    try:
        asked = msgspec.json.decode(body, type=_Show)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "invalid_request", f"The body does not name a model: {error}.") from None
    model = _named(asked.model or asked.name, models)
    shown: Json = {"details": {}, "model_info": {}, "capabilities": model.capabilities}
    for server in servers:
        if server.findings.kind == "ollama" and model.model in server.models:
            try:
                said = await server.show(model.model)
            except OSError as error:
                raise Unreachable(server.destination.name, error) from None
            return shown | {name: said[name] for name in _SHOWN.intersection(said)} if isinstance(said, dict) else shown
    return shown


def _version(servers: Sequence[Server]) -> Json:
    for server in servers:
        if server.findings.ollama_version:
            return {"version": server.findings.ollama_version}
    raise Refusal(404, "unknown_path", "No server of this node is an Ollama.")


def _named[Found](name: str, by_name: dict[str, Found]) -> Found:
    if found := by_name.get(name) or by_name.get(f"{name}:latest"):
        return found
    raise Refusal(404, "model_not_found", f"No node serves the model {name[:NAME_LENGTH_MAX]!r}.")


def _entry(model: FleetModel, said: Json) -> Json:
    openai = {"id": model.model, "object": "model", "created": 0, "owned_by": model.provider}
    anthropic = {"type": "model", "display_name": model.model, "created_at": "1970-01-01T00:00:00Z"}
    fleet = {"nodes": model.nodes, "capabilities": model.capabilities, "context_window": model.context_window}
    return openai | anthropic | said | fleet
