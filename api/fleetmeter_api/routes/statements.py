"""The monthly statement, and what the hardware cost."""

from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from fleetmeter_api.answers import (
    REPORT_HEADERS,
    Money,
    Range,
    Respond,
    Rows,
    documented,
    freshness,
    json_answer,
    refuse_stray_parameters,
)
from fleetmeter_api.filters import AnyFilters, ViewersFilters
from fleetmeter_api.rows import Dimensions
from fleetmeter_core.dimensions import DIMENSION_LIST
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection, parse_by
from fleetmeter_warehouse.reports.statements.breakdown import break_down
from fleetmeter_warehouse.reports.statements.exports import Format, export, file_name
from fleetmeter_warehouse.reports.statements.gpu_cost import gpu_report
from fleetmeter_warehouse.reports.statements.rows import Idle
from fleetmeter_warehouse.reports.statements.statement import statement

_MEDIA_TYPES = {
    "csv": "text/csv",
    "focus": "text/csv",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "parquet": "application/vnd.apache.parquet",
}

router = APIRouter(prefix="/v1", tags=["finance"])


class GpuCostRow(Dimensions):  # type: ignore[misc]
    """It has the columns of `by`. Idle time on a node that nobody used has a null tenant and model."""

    day: date | None = None
    gpu_seconds: float = Field(description="While calls ran")
    idle_gpu_seconds: float = Field(description="Each node's idle time is shared among its users, by GPU-seconds")
    utilization: float | None = Field(description="The busy part of the time, from 0 to 1")
    busy_cost: Money
    idle_cost: Money
    cost: Money = Field(description="Busy and idle together")
    tokens: int = Field(description="Input and output")
    cost_per_million_tokens: Money | None = Field(description="With idle time included")
    measured_utilization: float | None = Field(description="The cards' own mean, from 0 to 1. Null without samples")
    unmetered_gpu_seconds: float | None = Field(description="At least this much work was done with no metered call")
    kwh: float | None = Field(description="The cards' energy, busy and idle, shared as the cost is")
    kwh_per_million_tokens: float | None


class GpuWorkRow(Dimensions):  # type: ignore[misc]
    """It has the columns of `by`."""

    day: date | None = None
    calls: int
    gpu_seconds: float = Field(description="The sum of the next three")
    prompt_gpu_seconds: float
    decode_gpu_seconds: float
    equal_gpu_seconds: float = Field(description="Of calls with no token counts, or in a month closed under that rule")
    equal_share_calls: int
    ms_per_prompt_token: float | None = Field(description="For each one that the cache did not hold")
    ns_per_prompt_token_pair: float | None = Field(description="For each such token and each token before it")
    ms_per_step: float | None = Field(description="Shared among the replies that the step makes a token for")
    us_per_context_token: float | None = Field(description="For each step and each token of a reply's context")


class StatementRow(Dimensions):  # type: ignore[misc]
    month: str
    line: Literal["usage", "idle", "correction", "remainder"]
    corrects: str | None = Field(description="The closed month that a correction is for")
    tenant: str | None = Field(description="Null for idle time, as are provider and model")
    provider: str | None
    model: str | None
    calls: int
    input_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    output_tokens: int
    reasoning_tokens: int
    call_seconds: float = Field(description="From send to end, for each call in full")
    gpu_seconds: float | None = Field(description="The share of the nodes' time, times their GPUs")
    charges: Money = Field(description="The calls at their prices")
    allocated_gpu_cost: Money = Field(description="The share of what the hardware cost. Never add it to the charges")
    of_which_idle: Money
    currency: str
    unpriced_calls: int = Field(description="Remote calls with no price, which the charges leave out")
    estimated_calls: int = Field(description="Calls whose server gave no token count")
    estimated_tokens: int


class StatementAnswer(Rows[StatementRow]):
    closed: bool


@router.get("/gpu-cost", summary="What the hardware cost", responses=documented(Rows[GpuCostRow]))
async def get_gpu_cost(
    period: Range,
    respond: Respond,
    filters: AnyFilters,
    by: Annotated[str | None, Query(description=f"Any of day, {DIMENSION_LIST}. The default is node")] = None,
) -> Response:
    """Only time for which a node has a cost counts. Days are those of the billing zone."""
    return await respond(lambda reader: gpu_report(reader, Selection(period, filters), by), period)


@router.get("/gpu-work", summary="The work behind each share of GPU cost", responses=documented(Rows[GpuWorkRow]))
async def get_gpu_work(
    period: Range,
    respond: Respond,
    filters: AnyFilters,
    by: Annotated[str | None, Query(description="As for `/v1/gpu-cost`. The default is node,model,tenant")] = None,
) -> Response:
    """A rate is the mean of those that were fitted each hour, weighted by GPU-seconds."""
    return await respond(lambda reader: gpu_report(reader, Selection(period, filters), by, explain=True), period)


@router.get(
    "/export",
    summary="A month's statement",
    responses={200: {"model": StatementAnswer, "content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}},
)
async def get_export(
    request: Request,
    filters: ViewersFilters,
    month: Annotated[str, Query(description="In the billing zone", examples=["2026-12"])],
    format: Annotated[Format, Query(description="`focus` is CSV in FOCUS 1.2")] = "json",
    idle: Annotated[
        Idle, Query(description="Idle GPU cost on its own line, or shared among each node's users")
    ] = "line",
    by: Annotated[str, Query(description="Divides each line by these dimensions", examples=["user,tag.project"])] = "",
) -> Response:
    """A closed month's lines are the same ever after. A tenant's key gets its own lines only."""
    refuse_stray_parameters(request)
    keys = parse_by(by)

    def respond(reader: Reader) -> Response:
        stated = statement(reader, month)
        contents = export(break_down(reader, stated, keys, filters), format, idle)
        if format != "json":
            headers = REPORT_HEADERS | {"Content-Disposition": f'attachment; filename="{file_name(month, format)}"'}
            return Response(contents, headers=headers, media_type=_MEDIA_TYPES[format])
        fields = freshness(reader.snapshot) | {"currency": stated.closing.currency, "closed": stated.closed}
        return Response(json_answer(contents, fields), headers=REPORT_HEADERS, media_type="application/json")

    response: Response = await request.app.state.reports.run(respond)
    return response
