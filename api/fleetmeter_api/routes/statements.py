"""The monthly statement, and what the hardware cost."""

from datetime import date, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from fleetmeter_api.answers import (
    REPORT_HEADERS,
    Money,
    Range,
    Respond,
    RespondAsThen,
    Rows,
    documented,
    freshness,
    json_answer,
    refuse_stray_parameters,
)
from fleetmeter_api.filters import AnyFilters, ViewersFilters
from fleetmeter_api.rows import Dimensions
from fleetmeter_core.dimensions import DIMENSION_LIST
from fleetmeter_core.events.finance import Idle
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.statements.exports import Format, export, file_name
from fleetmeter_warehouse.reports.statements.gpu_cost import gpu_cost_report, gpu_work_report
from fleetmeter_warehouse.reports.statements.summary import DEFAULT_BY, statement_summary

_MEDIA_TYPES = {
    "csv": "text/csv",
    "focus": "text/csv",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "parquet": "application/vnd.apache.parquet",
}

Month = Annotated[str, Query(description="In the billing zone", examples=["2026-12"])]
IdleRule = Annotated[
    Idle | None,
    Query(description="Idle GPU cost on its own line, or shared among each node's users. Default: as the books say"),
]
LineKind = Literal["usage", "idle", "adjustment", "overhead", "correction", "remainder"]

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
    line: LineKind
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
    due_at_price: Money | None = Field(None, description="This and the rest are absent where the closing lacks them")
    due_at_gpu_cost: Money | None = None
    markup: Money | None = Field(None, description="Negative for a discount")
    adjustments: Money | None = None
    amount_due: Money | None = Field(None, description="What the tenant owes: the sum of the four before it")
    entry: str | None = Field(None, description="An adjustment's name")
    reason: str | None = Field(None, description="Why an adjustment was made")


class StatementAnswer(Rows[StatementRow]):
    closed: bool


class StatementTotal(BaseModel):
    amount_due: Money
    adjustments: Money = Field(description="Credits, fees and shares of overhead")
    of_which_corrections: Money = Field(description="The part of the amount due that is for earlier months")
    charges: Money
    allocated_gpu_cost: Money
    of_which_idle: Money
    calls: int
    unpriced_calls: int
    estimated_tokens: int


class AmountDueRow(StatementTotal, Dimensions):  # type: ignore[misc]
    """It has the columns of `by`. Idle time that nobody was given has no tenant."""

    due_at_price: Money
    due_at_gpu_cost: Money
    markup: Money = Field(description="Negative for a discount")
    gpu_seconds: float | None
    input_tokens: int
    output_tokens: int
    estimated_calls: int


class StatementChange(BaseModel):
    line: LineKind
    corrects: str | None
    cost_center: str | None
    tenant: str | None
    provider: str | None
    model: str | None
    entry: str | None
    reason: str | None
    calls: int
    amount_due: Money


class AmountsDue(Rows[AmountDueRow]):
    month: str
    since: datetime
    until: datetime
    timezone: str
    closed: bool
    closed_at: datetime | None
    corrects: list[str] = Field(description="The earlier months that it has corrections for")
    total: StatementTotal | None = Field(description="Null if it has no lines")
    uncosted_calls: int = Field(description="Those of lines that are due at their GPU cost, and have none")
    changes: list[StatementChange] = Field(description="Its corrections and adjustments, line by line")


@router.get("/gpu-cost", summary="What the hardware cost", responses=documented(Rows[GpuCostRow]))
async def get_gpu_cost(
    period: Range,
    respond: RespondAsThen,
    filters: AnyFilters,
    by: Annotated[str | None, Query(description=f"Any of day, {DIMENSION_LIST}. The default is node")] = None,
) -> Response:
    """Only time for which a node has a cost counts. Days are those of the billing zone."""
    return await respond(lambda reader: gpu_cost_report(reader, Selection(period, filters), by), period)


@router.get("/gpu-work", summary="The work behind each share of GPU cost", responses=documented(Rows[GpuWorkRow]))
async def get_gpu_work(
    period: Range,
    respond: Respond,
    filters: AnyFilters,
    by: Annotated[str | None, Query(description="As for `/v1/gpu-cost`. The default is node,model,tenant")] = None,
) -> Response:
    """A rate is the mean of those that were fitted each hour, weighted by GPU-seconds."""
    return await respond(lambda reader: gpu_work_report(reader, Selection(period, filters), by), period)


@router.get("/statement", summary="What each tenant or cost centre owes", responses=documented(AmountsDue))
async def get_statement(
    respond: RespondAsThen,
    filters: ViewersFilters,
    month: Month,
    by: Annotated[str, Query(description=f"Any of {DIMENSION_LIST}")] = DEFAULT_BY,
    idle: IdleRule = None,
) -> Response:
    """The sums of the lines of `/v1/export`. A tenant's key gets its own only."""
    return await respond(lambda reader: statement_summary(reader, filters, month, by, idle))


@router.get(
    "/export",
    summary="A month's statement",
    responses={200: {"model": StatementAnswer, "content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}},
)
async def get_export(
    request: Request,
    filters: ViewersFilters,
    month: Month,
    format: Annotated[Format, Query(description="`focus` is CSV in FOCUS 1.2")] = "json",
    idle: IdleRule = None,
    by: Annotated[str, Query(description="Divides each line by these dimensions", examples=["user,tag.project"])] = "",
) -> Response:
    """A closed month's lines are the same ever after. A tenant's key gets its own lines only."""
    refuse_stray_parameters(request)

    def respond(reader: Reader) -> Response:
        contents, (stated, *_) = export(reader, filters, month, format, by, idle)
        if format != "json":
            headers = REPORT_HEADERS | {"Content-Disposition": f'attachment; filename="{file_name(month, format)}"'}
            return Response(contents, headers=headers, media_type=_MEDIA_TYPES[format])
        fields = freshness(reader.snapshot) | {"currency": stated.closing.currency, "closed": stated.closed}
        return Response(json_answer(contents, fields), headers=REPORT_HEADERS, media_type="application/json")

    response: Response = await request.app.state.reports.run(respond)
    return response
