"""The price list."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from fleetmeter_api.answers import Money, Respond, Rows, documented
from fleetmeter_warehouse.reports.prices import list_prices
from fleetmeter_warehouse.reports.ranges import TimeRange

router = APIRouter(prefix="/v1", tags=["finance"])


class PriceRow(BaseModel):
    """A price or, with a service tier, a region, hours or a prompt length, one of its tiers."""

    provider: str = Field(examples=["openai"])
    model: str = Field(examples=["gpt-5"])
    tenant: str | None
    node: str | None
    valid_from: datetime
    valid_until: datetime | None
    service_tier: str | None
    region: str | None
    hours: str | None = Field(description="In UTC", examples=["16:30-00:30"])
    above_input_tokens: int | None
    per_second: Money | None
    per_million_input: Money | None
    per_million_cached: Money | None
    per_million_cache_write: Money | None
    per_million_output: Money | None
    multiplier: Money | None = Field(description="Of every rate for tokens")
    other_rates: str | None = Field(examples=["per_million_cache_write_1h=6 per_thousand_web_searches=10"])
    currency: str | None = Field(description="Null is the books' own")
    listed_in: str | None = Field(description="The public list that it was adopted from")
    stands_alone: bool | None = Field(description="True if it follows no wider price, and covers no dated snapshot")
    same_as: str | None = Field(description="The model that a deployment runs")
    context_window: int | None
    capabilities: str | None
    set_at: datetime


@router.get("/prices", summary="Every model's prices", responses=documented(Rows[PriceRow]))
async def get_prices(
    request: Request,
    respond: Respond,
    at: Annotated[str | None, Query(description="Only those that hold then", examples=["now"])] = None,
) -> Response:
    """With their history. As CSV it can be edited and imported again."""
    return await respond(lambda reader: list_prices(reader, at), TimeRange(zone=request.state.billing.zone))
