"""A route for each operation in `fleetmeter_control.operations`."""

import asyncio
import contextlib
import hashlib
import importlib
import os
import pkgutil
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from fleetmeter_api import auth
from fleetmeter_api.answers import REPORT_HEADERS
from fleetmeter_api.intake import read_body
from fleetmeter_api.operation_schemas import UploadQuery, described
from fleetmeter_control import operations
from fleetmeter_control.caller import Caller
from fleetmeter_control.operation import FILE, OPERATIONS, Operation, converted
from fleetmeter_control.operations.store import LedgerWriter
from fleetmeter_control.upload import Upload
from fleetmeter_warehouse.reports.ranges import BadParameter

UPLOAD_BYTES_MAX = 2**30

_THREADS = 32


@contextlib.asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.turns = defaultdict(asyncio.Lock)
    with ThreadPoolExecutor(_THREADS, "change") as app.state.changes:
        yield


router = APIRouter(lifespan=_lifespan)


def _add_route(operation: Operation) -> None:
    async def endpoint(request: Request) -> Response:
        fields = await _fields(request, operation)
        if not operation.takes_file:
            return await _perform(request, operation, _checked(operation, fields))
        names = UploadQuery.__struct_fields__
        about_file = converted({name: fields.pop(name) for name in names if name in fields}, UploadQuery)
        asked = _checked(operation, fields)
        with tempfile.TemporaryDirectory(prefix="fleetmeter-") as folder:
            upload = await _received(request, about_file, Path(folder))
            return await _perform(request, operation, asked, upload)

    router.add_api_route(
        operation.path,
        endpoint,
        methods=[operation.method],
        dependencies=[Depends(auth.Allow(*operation.roles))],
        **described(operation),
    )


def _checked(operation: Operation, fields: dict[str, Any]) -> msgspec.Struct:
    return converted(fields, operation.request_type, from_text=not operation.has_json_body)


async def _fields(request: Request, operation: Operation) -> dict[str, Any]:
    """What the path, the query and a JSON body say."""
    if operation.has_json_body:
        if stray := next(iter(request.query_params), None):
            raise BadParameter(stray[:60], "this route takes its fields in a JSON body, and not in the query.")
        try:
            fields = msgspec.json.decode(await read_body(request) or b"{}", type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise BadParameter("body", f"it is not a JSON object: {error}.") from None
    else:
        types: tuple[Any, ...] = (operation.request_type, *[UploadQuery] * operation.takes_file)
        repeatable = {
            field.encode_name
            for kind in types
            for field in msgspec.structs.fields(kind)
            if re.search(r"\b(tuple|list)\[", str(field.type))
        }
        fields = {}
        for name in request.query_params:
            values = request.query_params.getlist(name)
            if len(values) > 1 and name not in repeatable:
                raise BadParameter(name[:60], "given more than once.")
            fields[name] = values if name in repeatable else values[0]
    if twice := fields.keys() & request.path_params:
        raise BadParameter(twice.pop(), "the path already gives it.")
    return fields | request.path_params


async def _received(request: Request, about_file: UploadQuery, folder: Path) -> Upload:
    options = msgspec.structs.asdict(about_file)
    # The name shows in messages and in `rejects`. It cannot lead out of the folder.
    path = folder / (re.sub(r"[/\\\x00-\x1f]", "_", options.pop("filename"))[-60:].lstrip(".") or "upload")
    too_large = HTTPException(413, f"The file is over {UPLOAD_BYTES_MAX // 2**30} GiB. Gzip it, or send it in parts.")
    if int(request.headers.get("content-length", 0)) > UPLOAD_BYTES_MAX:
        raise too_large
    try:
        with path.open("wb") as file:
            async for chunk in request.stream():
                if file.tell() + len(chunk) > UPLOAD_BYTES_MAX:
                    raise too_large
                await asyncio.to_thread(file.write, chunk)
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    if saved_at := options.pop("saved_at"):
        os.utime(path, (saved_at.timestamp(),) * 2)
    return Upload(path=path, **options)


# Left to itself, a decimal writes a small amount as 0E-12.
_encode_answer = msgspec.json.Encoder(decimal_format="{:f}".format).encode


async def _perform(
    request: Request, operation: Operation, asked: msgspec.Struct, upload: Upload | None = None
) -> Response:
    state, arguments = request.app.state, operation.arguments(asked) | ({FILE: upload} if upload else {})

    if operation.writes:
        result = await _change(
            request, operation, asked, upload, lambda writer: operation.function(writer, **arguments)
        )
    else:
        result = await state.reports.run(lambda reader: operation.function(reader, **arguments))
    return Response(_encode_answer(result), headers=REPORT_HEADERS, media_type="application/json")


async def _change(
    request: Request,
    operation: Operation,
    asked: msgspec.Struct,
    upload: Upload | None,
    work: Callable[[LedgerWriter], object],
) -> object:
    """Changes to one kind of thing take turns, so that a key can be revoked during a long import."""
    state = request.app.state
    in_thread = partial(asyncio.get_running_loop().run_in_executor, state.changes)
    writer = LedgerWriter(
        state.settings,
        auth.actor_of(request.state.holder),
        getattr(asked, "reason", None),
        dry_run=getattr(asked, "dry_run", False),
        any_billing=operation.any_billing,
        ledger=state.ledger,
        caller=await in_thread(_caller, request, operation, asked, upload),
    )
    try:
        async with state.turns[operation.resource]:
            return await in_thread(work, writer)
    finally:
        # This waits for the proxies, which the next change need not.
        await in_thread(writer.__exit__, sys.exc_info()[0])


def _caller(request: Request, operation: Operation, asked: msgspec.Struct, upload: Upload | None) -> Caller:
    about_file = None
    if upload:
        with upload.path.open("rb") as file:
            about_file = hashlib.file_digest(file, "sha256").hexdigest(), request.url.query
    content = msgspec.json.encode([operation.function.__name__, asked, about_file], order="sorted")
    return Caller(request.state.holder, auth.secret_of(request), content, request.headers.get("idempotency-key"))


for _module in pkgutil.iter_modules(operations.__path__):
    importlib.import_module(f"{operations.__name__}.{_module.name}")
for _operation in OPERATIONS.values():
    _add_route(_operation)
