"""What OpenAPI says of an operation. FastAPI cannot work it out, since the types are msgspec's."""

import inspect
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from fleetmeter_control.operation import Operation
from fleetmeter_control.upload import FileOptions
from fleetmeter_core.events.fields import Time, doc

_FILE_BODY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": {"type": "string"},
    "description": "Any text. The same request with the same text changes nothing again, whatever came between",
}


class UploadQuery(FileOptions, kw_only=True):
    filename: Annotated[str, doc("Its name, for messages. End it in .gz if it is gzipped")] = "upload"
    saved_at: Annotated[Time, doc("When it was downloaded, as a provider's last day may be partial")] | None = None


def described(operation: Operation) -> dict[str, Any]:
    """The arguments that document its route."""
    summary, _, description = (inspect.getdoc(operation.function) or "").partition("\n\n")
    request = _schema(operation.request_type)
    extra: dict[str, Any] = {"parameters": list(_parameters(request, operation.path_fields, "path"))}
    if operation.has_json_body:
        request["required"] = [name for name in request["required"] if name not in operation.path_fields]
        extra["requestBody"] = {"required": True, "content": {"application/json": {"schema": request}}}
    else:
        extra["parameters"] += _parameters(request, list(request["properties"]), "query")
    if operation.takes_file:
        about_file = _schema(UploadQuery)
        extra["parameters"] += _parameters(about_file, list(about_file["properties"]), "query")
        extra["requestBody"] = {"required": True, "content": _FILE_BODY}
    extra["parameters"] += [_IDEMPOTENCY_KEY] * operation.writes
    extra["responses"] = json_responses(operation.result_type)
    return {
        "operation_id": operation.function.__name__,
        "summary": summary.removesuffix("."),
        "description": description or None,
        "tags": [operation.resource],
        "openapi_extra": extra,
    }


def json_responses(kind: Any) -> dict[str, Any]:
    return {"200": {"content": {"application/json": {"schema": _schema(kind)}}}}


def _parameters(schema: dict[str, Any], names: list[str], place: str) -> Iterator[dict[str, Any]]:
    """It takes them out of the object's schema."""
    for name in names:
        field = schema["properties"].pop(name)
        # A query has no null: the parameter is left out.
        if choices := [choice for choice in field.pop("anyOf", ()) if choice != {"type": "null"}]:
            field |= choices[0] if len(choices) == 1 else {"anyOf": choices}
        if field.get("default", ...) is None:
            del field["default"]
        about = {"description": field.pop("description")} if "description" in field else {}
        yield {"name": name, "in": place, "required": name in schema["required"], "schema": field, **about}


def _schema(kind: Any) -> dict[str, Any]:
    """With each reference replaced by what it refers to, so that it can stand anywhere in the document."""
    (schema,), components = msgspec.json.schema_components([kind], ref_template="{name}")

    def whole(part: Any) -> Any:
        if isinstance(part, dict):
            fields = components[part["$ref"]] | part if "$ref" in part else part
            if isinstance(pattern := fields.get("pattern"), str):
                # JSON Schema's patterns are JavaScript's, where `$` is what Python writes as `\Z`.
                fields = fields | {"pattern": pattern.replace(r"\Z", "$")}
            return {name: whole(value) for name, value in fields.items() if name != "$ref"}
        return [whole(item) for item in part] if isinstance(part, list) else part

    resolved: dict[str, Any] = whole(schema)
    return resolved
