"""The books behind an API, for commands that are given --api."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import msgspec
import pyarrow as pa

from fleetmeter.cli.books import Books
from fleetmeter_control.operation import FILE, OPERATIONS, Operation
from fleetmeter_control.upload import FileOptions, Upload
from fleetmeter_core.capacity.question import Question
from fleetmeter_core.errors import BadFile, FleetmeterError
from fleetmeter_core.events.finance import Billing
from fleetmeter_warehouse.reports.formats import ARROW_FIELDS_KEY
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange
from fleetmeter_warehouse.reports.reader import Answer
from fleetmeter_warehouse.reports.selection import Filters, Selection

KEY_VARIABLE = "FLEETMETER_API_KEY"

_CONNECT_TIMEOUT_S = 10
# An import or a back-dated price may take this long.
_ANSWER_TIMEOUT_S = 3_600
_PAUSES_S = (0.2, 1)

Query = list[tuple[str, object]]


class RemoteBooks(Books):
    def __init__(self, url: str) -> None:
        self._url = url
        try:
            self._address = urlsplit(url)
            if self._address.scheme not in ("http", "https") or not self._address.hostname or self._address.port == 0:
                raise ValueError
        except ValueError:
            raise FleetmeterError(f"--api: {url!r} is not an address such as https://meter.example.com:8401.") from None

    @functools.cached_property
    def billing(self) -> Billing:
        return self._decoded(self.send("GET", "/v1/billing"), Billing)

    def _perform(self, operation: Operation, request: msgspec.Struct, upload: Upload | None) -> object:
        fields = msgspec.to_builtins(request)
        in_path = {name: quote(str(fields.pop(name)), safe="") for name in operation.path_fields}
        path = operation.path.replace(":path}", "}").format_map(in_path)
        if operation.has_json_body:
            answer = self.send(operation.method, path, body=msgspec.json.encode(fields))
        else:
            if upload:
                fields |= {name: getattr(upload, name) for name in FileOptions.__struct_fields__}
                fields["filename"] = upload.path.name.encode(errors="replace").decode()
                fields["saved_at"] = datetime.fromtimestamp(upload.path.stat().st_mtime, UTC).isoformat()
            query: Query = [(name, value) for name, value in fields.items() if value is not None]
            answer = self.send(operation.method, path, query, upload.path if upload else None)
        return self._decoded(answer, operation.result_type)

    def check_writable(self, function: Callable[..., object]) -> None:
        role = self._decoded(self.send("GET", "/v1/viewer"), dict[str, Any]).get("role")
        if role not in ("admin", *OPERATIONS[function].roles):
            raise FleetmeterError(f"A {role} key may not do this.")

    def report(self, path: str, function: Callable[..., pa.Table | Answer], /, *values: Any, **named: Any) -> Answer:
        given = dict(zip(list(inspect.signature(function).parameters)[1:], values, strict=False)) | named
        answer = self.send("GET", path, [*query_of(given), ("format", "arrow")])
        try:
            rows = pa.ipc.open_stream(answer).read_all()
        except pa.ArrowException as error:
            raise self._not_an_api(error) from None
        return Answer(rows.replace_schema_metadata(), msgspec.json.decode(rows.schema.metadata[ARROW_FIELDS_KEY]))

    def send(self, method: str, path: str, query: Query | None = None, body: bytes | Path | None = None) -> bytes:
        """The body of a 2xx. A broken connection is tried again, and the Idempotency-Key makes that safe."""
        target = self._address.path.rstrip("/") + path + (f"?{urlencode(query, doseq=True)}" if query else "")
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        if body is not None:
            headers["Content-Type"] = "application/json" if isinstance(body, bytes) else "application/octet-stream"
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise FleetmeterError(f"{KEY_VARIABLE} does not hold a key.")
            headers["Authorization"] = f"Bearer {key}"
        for pause_s in (*_PAUSES_S, None):
            with body.open("rb") if isinstance(body, Path) else contextlib.nullcontext(body) as content:
                if isinstance(body, Path) and body.is_file():
                    headers["Content-Length"] = str(body.stat().st_size)
                try:
                    status, answer = self._exchange(method, target, content, headers)
                    break
                except (OSError, HTTPException) as error:
                    if pause_s is None or not isinstance(error, ConnectionResetError):
                        cause = getattr(error, "strerror", None) or error
                        raise FleetmeterError(f"The API at {self._url} did not answer: {cause}.") from None
            time.sleep(pause_s)
        if status >= 300:
            raise self._refusal(status, answer)
        return answer

    def _exchange(self, method: str, target: str, body: Any, headers: dict[str, str]) -> tuple[int, bytes]:
        connect = HTTPSConnection if self._address.scheme == "https" else HTTPConnection
        with contextlib.closing(connect(self._address.netloc, timeout=_CONNECT_TIMEOUT_S, blocksize=2**20)) as link:
            link.connect()
            link.sock.settimeout(_ANSWER_TIMEOUT_S)
            # A refusal may come, and close the connection, before a large file is all sent.
            with contextlib.suppress(BrokenPipeError):
                link.request(method, target, body, headers)
            response = link.getresponse()
            return response.status, response.read()

    def _refusal(self, status: int, answer: bytes) -> FleetmeterError:
        """The error that the same code would raise in this process."""
        try:
            detail = str(msgspec.json.decode(answer)["detail"])
        except ValueError, TypeError, KeyError:
            return FleetmeterError(f"{self._url} answered {status}, and not as a Fleetmeter API does.")
        if status == 401:
            return FleetmeterError(f"The API at {self._url} needs a valid key in {KEY_VARIABLE}. {detail}")
        if detail in ("Not Found", "Method Not Allowed"):
            return FleetmeterError(f"{self._url} has no such route. It may be the API of an earlier release.")
        if status == 422 and (found := re.fullmatch(r"(\w+): (.*)", detail, re.DOTALL)):
            return BadFile(found[2]) if found[1] == FILE else BadParameter(found[1], found[2])
        return FleetmeterError(detail)

    def _decoded[Result](self, answer: bytes, kind: type[Result]) -> Result:
        try:
            return msgspec.json.decode(answer, type=kind)
        except ValueError as error:
            raise self._not_an_api(error) from None

    def _not_an_api(self, error: Exception) -> FleetmeterError:
        return FleetmeterError(f"{self._url} did not answer as this release's API does: {error}.")


def query_of(values: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """A report's arguments as its route takes them."""
    for name, value in values.items():
        match value:
            case Selection():
                yield from query_of({"period": value.period, "filters": value.filters})
            case TimeRange():
                yield from query_of({"since": value.since, "until": value.until, "tz": value.zone.key})
            case Filters():
                yield from value.values
            case Question():
                yield from query_of(dataclasses.asdict(value))
            case datetime():
                yield name, value.isoformat()
            case tuple() | list():
                yield name, ",".join(map(str, value))
            case _ if value is not None:
                yield name.rstrip("_"), value
