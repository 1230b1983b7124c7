"""What the nodes cost, and what their cards measured."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from fleetmeter_api.answers import Range, Respond, Rows, documented
from fleetmeter_warehouse.reports.gpu_cards import gpu_cards
from fleetmeter_warehouse.reports.node_costs import node_costs

router = APIRouter(prefix="/v1", tags=["finance"])


class NodeCostRow(BaseModel):
    node: str
    gpus: float
    per_gpu_hour: Decimal | None
    per_month: Decimal | None = Field(description="For the whole node, where it has no cost by the hour")
    valid_from: datetime
    valid_until: datetime | None


class GpuRow(BaseModel):
    node: str
    gpu: str
    hardware: str | None
    last_sampled_at: datetime
    utilization: float | None = Field(description="The mean, from 0 to 1")
    power_watts: float | None = Field(description="The mean")
    kwh: float | None
    temperature_celsius_max: float | None
    memory_used_bytes: int | None = Field(description="In the last sample, as are the throttle reasons")
    memory_total_bytes: int | None
    throttle_reasons: str | None


@router.get("/gpus", summary="What each card measured", responses=documented(Rows[GpuRow]))
async def get_gpus(period: Range, respond: Respond, node: str | None = None) -> Response:
    """Over the samples that ended in the range."""
    return await respond(lambda reader: gpu_cards(reader, period, node), period)


@router.get("/node-costs", summary="What each node costs", responses=documented(Rows[NodeCostRow]))
async def get_node_costs(
    respond: Respond, history: Annotated[bool, Query(description="Every record, not only those that hold now")] = False
) -> Response:
    return await respond(lambda reader: node_costs(reader, history))
