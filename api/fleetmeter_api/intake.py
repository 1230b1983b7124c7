"""What the routes that take events share: reading a body within its limit, and the spool that the events go to."""

import gzip
import threading
import zlib
from collections.abc import Iterable
from io import BytesIO

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from fleetmeter_api.record_keys import UNKEYED, keyed_records
from fleetmeter_core.records import RECORD_BYTES_MAX, Record
from fleetmeter_core.settings import Settings
from fleetmeter_transport.spool import SpoolFull, SpoolWriter

_INFLATED_AT_ONCE_BYTES = 2**20


class EventSpool:
    """The API's partition of the spool. It is claimed by the first events, so that a read-only folder can be served."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._spool: SpoolWriter | None = None

    def keep(self, records: Iterable[bytes]) -> None:
        with self._lock:
            spool = self._spool = self._spool or SpoolWriter(self._settings.spool_dir, node=self._settings.node)
        if not spool.has_room():
            raise SpoolFull(f"The disk of {self._settings.spool_dir} is nearly full. Nothing in this request was kept.")
        for lines in records:
            for record in keyed_records(lines) if self._settings.kafka.servers else [Record(UNKEYED, lines)]:
                spool.append(*record)
        spool.sync()

    def close(self) -> None:
        if self._spool:
            self._spool.close()
            self._spool = None


async def read_body(request: Request, bytes_max: int = RECORD_BYTES_MAX) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), bytes_max)
    body = BytesIO()
    try:
        async for chunk in request.stream():
            body.write(chunk)
            _check_size(body.tell(), bytes_max)
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return body.getvalue()


async def read_inflated_body(request: Request, bytes_max: int = RECORD_BYTES_MAX) -> bytes:
    """The limit holds both before and after gzip is undone."""
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise HTTPException(415, "Content-Encoding must be gzip, or left out.")
    body = await read_body(request, bytes_max)
    return await run_in_threadpool(_inflated, body, bytes_max) if encoding == "gzip" else body


def _inflated(compressed: bytes, bytes_max: int) -> bytes:
    source, body = gzip.GzipFile(fileobj=BytesIO(compressed)), BytesIO()
    try:
        while body.write(source.read(_INFLATED_AT_ONCE_BYTES)):
            _check_size(body.tell(), bytes_max)
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPException(400, f"The body is not whole gzip: {error}.") from None
    return body.getvalue()


def _check_size(size_bytes: int, bytes_max: int) -> None:
    if size_bytes > bytes_max:
        raise HTTPException(413, f"The body is over {bytes_max // 2**20} MiB. Send it in parts.")
