"""What every report's route shares: the range, the format, and saying how fresh the answer is."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa
from fastapi import Depends, Query, Request, Response
from fastapi.dependencies.models import Dependant
from pydantic import BaseModel, Field

from fleetmeter_api.report_runner import ReportRunner
from fleetmeter_core.dimensions import tag_name
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.formats import cell_text, encode_json, to_arrow, to_csv, to_json
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange, parse_range, quoted
from fleetmeter_warehouse.reports.reader import Answer, Reader, Report

Format = Literal["json", "csv", "arrow"]
Money = Annotated[str, Field(pattern=r"^-?\d+(\.\d+)?$", examples=["12.480000000000"])]

REPORT_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
MEDIA_TYPES = {"json": "application/json", "csv": "text/csv", "arrow": "application/vnd.apache.arrow.stream"}


class Rows[Row](BaseModel):
    """CSV and Arrow hold `data` alone, with the other fields in headers such as Fleetmeter-As-Of."""

    data: list[Row]
    as_of: datetime = Field(description="When the ledger last changed. All that it held then is in the answer")
    version: int = Field(description="The ledger's commit. The same range at the same version has the same answer")
    currency: str = Field(examples=["USD"])


def documented(answer: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """A report's `responses`, given `Rows[ItsRow]` or a subclass of that."""
    return {200: {"model": answer, "content": {MEDIA_TYPES["csv"]: {}, MEDIA_TYPES["arrow"]: {}}}}


def freshness(snapshot: Snapshot) -> dict[str, Any]:
    return {"as_of": snapshot.committed_at, "version": snapshot.version, "currency": snapshot.billing.currency}


def json_answer(rows: bytes, fields: dict[str, Any]) -> bytes:
    return encode_json({"data": msgspec.Raw(rows), **fields})


async def _time_range(
    request: Request,
    since: Annotated[
        str | None,
        Query(description="A date, a time, or a span back from now. Default: the start", examples=["168h"]),
    ] = None,
    until: Annotated[str | None, Query(description="Like `since`, and not included. Default: no end")] = None,
    tz: Annotated[
        str | None,
        Query(description="The zone of dates, buckets and times. Default: the billing zone", examples=["Asia/Tokyo"]),
    ] = None,
) -> TimeRange:
    return parse_range(since, until, request.state.billing.timezone if tz is None else tz)


Range = Annotated[TimeRange, Depends(_time_range)]


@dataclass(frozen=True)
class Responder:
    runner: ReportRunner
    format: Format

    async def __call__(self, report: Report, period: TimeRange = TimeRange()) -> Response:  # noqa: B008
        return await self.runner.run(partial(self._respond, report, period))

    def _respond(self, report: Report, period: TimeRange, reader: Reader) -> Response:
        answer = report(reader)
        answer = answer if isinstance(answer, Answer) else Answer(answer)
        reader.check_size(len(answer.rows))
        fields = freshness(reader.snapshot) | dict(answer.extras)
        if self.format == "json":
            body = json_answer(to_json(answer.rows, period.zone), fields)
        elif self.format == "csv":
            body = to_csv(answer.rows, period.zone)
        else:
            body = to_arrow(answer.rows, period.zone, fields)
        return Response(body, headers=REPORT_HEADERS | dict(_headers(fields)), media_type=MEDIA_TYPES[self.format])


async def _responder(
    request: Request, format: Annotated[Format | None, Query(description="Default: by Accept, else JSON")] = None
) -> Responder:
    refuse_stray_parameters(request)
    accepted = request.headers.get("accept", "").partition(",")[0].partition(";")[0].strip()
    formats: dict[str, Any] = {media_type: name for name, media_type in MEDIA_TYPES.items()}
    return Responder(request.app.state.reports, format or formats.get(accepted, "json"))


Respond = Annotated[Responder, Depends(_responder)]


async def _versioned_responder(
    respond: Respond,
    version: Annotated[
        int | None,
        Query(description="That of an answer of the last minute, for figures that add up with it, if it is still held"),
    ] = None,
) -> Callable[..., Awaitable[Response]]:
    def as_then(report: Report, reader: Reader) -> pa.Table | Answer:
        reader.go_back_to(version)
        return report(reader)

    return lambda report, *period: respond(partial(as_then, report), *period)


RespondAsThen = Annotated[Callable[..., Awaitable[Response]], Depends(_versioned_responder)]


def refuse_stray_parameters(request: Request) -> None:
    """A misspelt filter that was ignored would pass everyone's total off as one tenant's."""
    known = dict(_query_parameters(request.scope["route"].dependant))
    for name in request.query_params:
        if "tag" in known and tag_name(name) is not None:
            continue
        if name not in known:
            raise BadParameter(quoted(name), f"no such parameter. This route takes {', '.join(sorted(known))}.")
        if not known[name] and len(request.query_params.getlist(name)) > 1:
            raise BadParameter(name, "given more than once.")


def _query_parameters(dependant: Dependant) -> Iterator[tuple[str, bool]]:
    """Each one's name, and whether it may be repeated."""
    for parameter in dependant.query_params:
        yield parameter.alias, "list[" in str(parameter.field_info.annotation)
    for dependency in dependant.dependencies:
        yield from _query_parameters(dependency)


def _headers(fields: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, str | int | datetime) and (text := cell_text(value)).isascii() and text.isprintable():
            yield f"Fleetmeter-{name.replace('_', '-').title()}", text
