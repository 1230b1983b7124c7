"""Events from senders that run no proxy: our own, CloudEvents, OpenTelemetry's spans and LiteLLM's log."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial
from itertools import batched
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from fleetmeter_api import auth
from fleetmeter_api.intake import EventSpool, read_inflated_body
from fleetmeter_api.sent_changes import signed
from fleetmeter_core.events.admission import TENANT_ROLES
from fleetmeter_core.events.fields import encode_lines
from fleetmeter_core.policy import Holder
from fleetmeter_producers.gateways import cloudevents, litellm, otlp
from fleetmeter_producers.gateways.observer import Observer, TooManyEntries, Translation, UnreadableBody
from fleetmeter_transport.spool import SpoolFull

# These bodies hold prompts, and LiteLLM drops a batch of 512 calls that is refused.
TRACES_BYTES_MAX = 64 * 2**20
LITELLM_BYTES_MAX = 256 * 2**20

# So many observations fit in a record even if every name in them is as long as it may be.
_OBSERVATIONS_PER_RECORD = 256
_WARNING_INTERVAL_S = 60
_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_EXAMPLE = (
    '{"type":"call","id":"c1","node":"gpu-1","provider":"local","model":"qwen3-coder","tenant":"acme",'
    '"sent_at":"2026-12-01T10:00:00Z","ended_at":"2026-12-01T10:00:02.5Z","input_tokens":1000,"output_tokens":50}\n'
    '{"type":"timing","id":"c1","queued_ms":3.1,"first_token_ms":212,"decode_tps":41.7}\n'
)
_LINES = {"schema": {"type": "string"}}
_OBJECT = {"schema": {"type": "object"}}
_ARRAY = {"schema": {"type": "array", "items": {"type": "object"}}}

# A tenant's key may report calls too, which are then that tenant's.
Reporter = Annotated[Holder, Depends(auth.Allow("node", *TENANT_ROLES))]

log = logging.getLogger(__name__)


class Receipt(BaseModel):
    lines: int = Field(description="How many events are on disk. Any that cannot be used will be in `rejects`")
    rejected: int = Field(default=0, description="How many entries could not be read, and were not kept")
    reason: str | None = Field(default=None, description="Why the first of those could not")


@contextlib.asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.next_warning_at = 0.0
    with contextlib.closing(EventSpool(app.state.settings)) as app.state.intake:
        yield


router = APIRouter(tags=["events"], lifespan=_lifespan)


def _takes(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}


@router.post(
    "/v1/events",
    status_code=202,
    summary="Send events",
    response_model_exclude_defaults=True,
    openapi_extra=_takes(
        {"text/plain": _LINES | {"example": _EXAMPLE}, "application/x-ndjson": _LINES}
        | {cloudevents.ONE: _OBJECT, cloudevents.BATCH: _ARRAY}
    ),
)
async def send_events(request: Request, sender: auth.Sender) -> Receipt:
    """Up to 16 MiB of NDJSON or CloudEvents, gzipped or not. A 202 means that it is on disk. An event sent twice counts
    once."""
    content_type, body = _content_type(request), await read_inflated_body(request)
    if cloudevents.is_cloudevents(content_type, request.headers):
        translate = partial(cloudevents.translate, body, content_type=content_type, headers=request.headers)
        return _receipt(await run_in_threadpool(_observe, request, sender, translate))
    return await run_in_threadpool(_accept, request.app.state.intake, sender, body)


@router.post(
    "/v1/ingest/litellm",
    summary="Send LiteLLM's log",
    response_model_exclude_defaults=True,
    openapi_extra=_takes({_JSON: _ARRAY}),
)
async def send_litellm_log(request: Request, sender: Reporter) -> Receipt:
    """What its `generic_api` callback posts, up to 256 MiB. No prompt or reply in it is kept."""
    body = await read_inflated_body(request, LITELLM_BYTES_MAX)
    return _receipt(await run_in_threadpool(_observe, request, sender, partial(litellm.translate, body)))


@router.post(
    "/v1/traces",
    summary="Send OpenTelemetry spans",
    responses={
        200: {"description": "OTLP's answer, with any partial success", "content": {_JSON: _OBJECT, _PROTOBUF: {}}},
        "4XX": {"description": "Refused, with the cause", "content": {_JSON: _OBJECT, _PROTOBUF: {}}},
    },
    openapi_extra=_takes({_JSON: _OBJECT, _PROTOBUF: {"schema": {"type": "string", "format": "binary"}}}),
)
async def send_traces(request: Request, sender: Reporter) -> Response:
    """OTLP over HTTP, up to 64 MiB. The spans of model calls are kept, without their prompts and replies."""
    content_type = _content_type(request)
    is_json = content_type != _PROTOBUF
    answer = partial(Response, media_type=_JSON if is_json else _PROTOBUF)
    try:
        if content_type not in (_JSON, _PROTOBUF):
            raise HTTPException(415, f"Content-Type must be {_PROTOBUF} or {_JSON}.")
        translate = partial(otlp.translate, await read_inflated_body(request, TRACES_BYTES_MAX), is_json=is_json)
        translation = await run_in_threadpool(_observe, request, sender, translate)
    except HTTPException as refusal:
        return answer(otlp.refusal(refusal.detail, is_json=is_json), refusal.status_code)
    except SpoolFull as error:
        return answer(otlp.refusal(str(error), is_json=is_json), 503)
    return answer(otlp.receipt(translation, is_json=is_json))


def _content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _accept(intake: EventSpool, sender: Holder, body: bytes) -> Receipt:
    if not body:
        return Receipt(lines=0)
    auth.check_may_send(sender, body)
    intake.keep([signed(body, auth.actor_of(sender))])
    return Receipt(lines=body.count(b"\n") + (not body.endswith(b"\n")))


def _observe(request: Request, sender: Holder, translate: Callable[[Observer], Translation]) -> Translation:
    state = request.app.state
    try:
        translation = translate(Observer(state.settings, sender, datetime.now(UTC)))
    except UnreadableBody as error:
        raise HTTPException(413 if isinstance(error, TooManyEntries) else 400, str(error)) from None
    if translation.observations:
        state.intake.keep(map(encode_lines, batched(translation.observations, _OBSERVATIONS_PER_RECORD, strict=False)))
    # Few senders read the answer.
    if translation.rejected and time.monotonic() >= state.next_warning_at:
        state.next_warning_at = time.monotonic() + _WARNING_INTERVAL_S
        log.warning(
            "%s left out %d of a batch, such as %s.", request.url.path, translation.rejected, translation.reason
        )
    return translation


def _receipt(translation: Translation) -> Receipt:
    if translation.rejected and not translation.observations:
        raise HTTPException(400, f"Nothing in this request was kept. {translation.reason}.")
    return Receipt(lines=len(translation.observations), rejected=translation.rejected, reason=translation.reason)
