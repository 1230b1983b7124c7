"""Usage, speed and single calls. A tenant's key sees its own calls only."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from fleetmeter_api.answers import Respond, Rows, documented
from fleetmeter_api.filters import Buckets, By, Selected
from fleetmeter_api.rows import CallsAnswer, SpeedAnswer, UsageAnswer
from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_warehouse.reports import calls, speed, usage
from fleetmeter_warehouse.reports.buckets import Bucket
from fleetmeter_warehouse.reports.occupancy import occupancy
from fleetmeter_warehouse.reports.selection import Filters, Selection, parse_by, parse_list
from fleetmeter_warehouse.rollups import FIGURES

PAGE_ROWS_MAX = 1_000
TOP_MAX = 10_000

router = APIRouter(prefix="/v1", tags=["calls"])


class OccupancyRow(BaseModel):
    bucket: datetime
    node: str
    provider: str
    model: str
    slots_in_use: float = Field(description="The mean number of calls that ran at once")


@router.get("/usage", summary="Calls, tokens, seconds and cost", responses=documented(UsageAnswer))
async def get_usage(
    selection: Selected,
    respond: Respond,
    by: By = usage.DEFAULT_BY,
    bucket: Buckets = None,
    top: Annotated[int | None, Query(ge=1, le=TOP_MAX, description="Only so many rows, costliest first")] = None,
) -> Response:
    """The rows of a range's buckets add up to the range, in any zone and across a clock change."""
    keys = parse_by(by)
    return await respond(lambda reader: usage.usage_with_total(reader, selection, keys, bucket, top), selection.period)


@router.get("/speed", summary="Waits and speeds", responses=documented(SpeedAnswer))
async def get_speed(
    selection: Selected,
    respond: Respond,
    by: By = speed.DEFAULT_BY,
    bucket: Buckets = None,
    figures: Annotated[str, Query(description="Fewer are quicker", examples=["decode_tps"])] = ",".join(FIGURES),
) -> Response:
    """Each figure's mean, p50, p95 and p99, over the calls that measured it."""
    keys, wanted = parse_by(by), parse_list("figures", figures, FIGURES)
    return await respond(lambda reader: speed.speed(reader, selection, keys, bucket, wanted), selection.period)


@router.get("/occupancy", summary="Slots in use over time", responses=documented(Rows[OccupancyRow]))
async def get_occupancy(selection: Selected, respond: Respond, bucket: Bucket = "hour") -> Response:
    """A call counts in every bucket that it ran through, once it has ended. It needs `since`."""
    return await respond(lambda reader: occupancy(reader, selection, bucket), selection.period)


@router.get("/calls", summary="Single calls", responses=documented(CallsAnswer))
async def get_calls(
    selection: Selected,
    respond: Respond,
    id: Annotated[str | None, Query(max_length=NAME_LENGTH_MAX, description="Only the call with this id")] = None,
    search: Annotated[
        str | None,
        Query(max_length=NAME_LENGTH_MAX, description=f"Text, in any case, in one of {', '.join(calls.SEARCHED)}"),
    ] = None,
    sort: calls.Sort = "newest",
    limit: Annotated[int, Query(ge=1, le=PAGE_ROWS_MAX)] = 100,
    cursor: Annotated[str | None, Query(description="The last page's `next_cursor`")] = None,
) -> Response:
    """Paging repeats no call and skips none, also while others arrive."""
    if id is not None:
        selection = Selection(selection.period, Filters((*selection.filters.values, ("id", (id,)))))
    page = calls.Page(sort, limit, cursor, search)
    return await respond(lambda reader: calls.calls(reader, selection, page), selection.period)
