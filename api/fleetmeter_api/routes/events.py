"""Events from senders that run no proxy."""

import contextlib
import gzip
import threading
import zlib
from collections.abc import AsyncIterator
from io import BytesIO

from fastapi import APIRouter, FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from fleetmeter_api import auth
from fleetmeter_api.record_keys import UNKEYED, keyed_records
from fleetmeter_api.sent_changes import signed
from fleetmeter_core.policy import Holder
from fleetmeter_core.records import RECORD_BYTES_MAX, Record
from fleetmeter_core.settings import Settings
from fleetmeter_transport.spool import SpoolFull, SpoolWriter

_EXAMPLE = (
    '{"type":"call","id":"c1","node":"gpu-1","provider":"local","model":"qwen3-coder","tenant":"acme",'
    '"sent_at":"2026-12-01T10:00:00Z","ended_at":"2026-12-01T10:00:02.5Z","input_tokens":1000,"output_tokens":50}\n'
    '{"type":"timing","id":"c1","queued_ms":3.1,"first_token_ms":212,"decode_tps":41.7}\n'
)
_LINES = {"schema": {"type": "string"}}
_BODY = {"required": True, "content": {"text/plain": _LINES | {"example": _EXAMPLE}, "application/x-ndjson": _LINES}}


class Receipt(BaseModel):
    lines: int = Field(description="How many lines are on disk. Any that cannot be used will be in `rejects`")


class EventSpool:
    """The API's partition of the spool. It is claimed by the first events, so that a read-only folder can be served."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._spool: SpoolWriter | None = None

    def keep(self, body: bytes) -> None:
        with self._lock:
            spool = self._spool = self._spool or SpoolWriter(self._settings.spool_dir, node=self._settings.node)
        if not spool.has_room():
            raise SpoolFull(f"The disk of {self._settings.spool_dir} is nearly full. Nothing in this request was kept.")
        for record in keyed_records(body) if self._settings.kafka.servers else [Record(UNKEYED, body)]:
            spool.append(*record)
        spool.sync()

    def close(self) -> None:
        if self._spool:
            self._spool.close()
            self._spool = None


@contextlib.asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    with contextlib.closing(EventSpool(app.state.settings)) as app.state.intake:
        yield


router = APIRouter(tags=["events"], lifespan=_lifespan)


@router.post("/v1/events", status_code=202, summary="Send events", openapi_extra={"requestBody": _BODY})
async def send_events(request: Request, sender: auth.Sender) -> Receipt:
    """Up to 16 MiB of NDJSON, gzipped or not. A 202 means that it is on disk. An event sent twice counts once."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise HTTPException(415, "Content-Encoding must be gzip, or left out.")
    body = await read_body(request)
    return await run_in_threadpool(_accept, request.app.state.intake, sender, body, gzipped=encoding == "gzip")


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body))
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return bytes(body)


def _accept(intake: EventSpool, sender: Holder, body: bytes, *, gzipped: bool) -> Receipt:
    if gzipped:
        try:
            body = gzip.GzipFile(fileobj=BytesIO(body)).read(RECORD_BYTES_MAX + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise HTTPException(400, f"The body is not whole gzip: {error}.") from None
        _check_size(len(body))
    if not body:
        return Receipt(lines=0)
    auth.check_may_send(sender, body)
    intake.keep(signed(body, auth.actor_of(sender)))
    return Receipt(lines=body.count(b"\n") + (not body.endswith(b"\n")))


def _check_size(size_bytes: int) -> None:
    if size_bytes > RECORD_BYTES_MAX:
        raise HTTPException(413, f"The body is over {RECORD_BYTES_MAX // 2**20} MiB. Send it in parts.")
