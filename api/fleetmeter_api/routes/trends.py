"""Where the amount due is heading, and why it changed."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from fleetmeter_api import auth
from fleetmeter_api.answers import Money, RespondAsThen, Rows, documented
from fleetmeter_warehouse.reports.explain import explain
from fleetmeter_warehouse.reports.forecast import forecast

router = APIRouter(prefix="/v1", tags=["finance"])

Tenant = Annotated[str | None, Query(description="Only this tenant. A tenant's key gets only its own")]
By = Annotated[str, Query(description="Any of tenant, provider and model, with commas between")]


class PayerKeys(BaseModel):
    tenant: str | None = None
    provider: str | None = None
    model: str | None = None


class ForecastFigures(BaseModel):
    month_before: Money
    so_far: Money
    forecast: Money = Field(description="What the month's calls will be due at, without adjustments")
    low: Money | None = Field(description="Null with too few days to tell")
    high: Money | None


class ForecastRow(ForecastFigures, PayerKeys):
    pass


class Forecast(Rows[ForecastRow]):
    month: str
    day: str
    confidence: float = Field(description="How often the month is meant to end between low and high")
    total: ForecastFigures = Field(description="Forecast by itself, so it need not be the sum of the rows")


class ChangeFigures(BaseModel):
    month_before: Money = Field(description="With the five changes, it adds up to amount_due")
    volume: Money = Field(description="From more or fewer tokens")
    mix: Money = Field(description="From other models, or other shares of input, cache and output")
    rate: Money = Field(description="From prices, markups, or the GPU cost of a token")
    adjustments: Money
    corrections: Money
    amount_due: Money


class ChangeRow(ChangeFigures, PayerKeys):
    pass


class Explanation(Rows[ChangeRow]):
    month: str
    ended: bool
    total: ChangeFigures


@router.get("/forecast", summary="What the month will come to", responses=documented(Forecast))
async def get_forecast(
    viewer: auth.Viewer,
    respond: RespondAsThen,
    tenant: Tenant = None,
    by: By = "tenant",
    on: Annotated[str | None, Query(description="A past date: the forecast as it was when that day began")] = None,
) -> Response:
    tenant = auth.confine(viewer, tenant)
    return await respond(lambda reader: forecast(reader, tenant, by, on))


@router.get("/explain", summary="Why a month differs from the one before", responses=documented(Explanation))
async def get_explanation(
    viewer: auth.Viewer,
    respond: RespondAsThen,
    month: Annotated[str, Query(examples=["2026-12"])],
    tenant: Tenant = None,
    by: By = "tenant",
) -> Response:
    """The largest change is first."""
    tenant = auth.confine(viewer, tenant)
    return await respond(lambda reader: explain(reader, month, tenant, by))
