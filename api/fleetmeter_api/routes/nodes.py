"""What the nodes cost."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from fleetmeter_api.answers import Respond, Rows, documented
from fleetmeter_warehouse.reports.node_costs import node_costs

router = APIRouter(prefix="/v1", tags=["finance"])


class NodeCostRow(BaseModel):
    node: str
    gpus: float
    per_gpu_hour: Decimal | None
    per_month: Decimal | None = Field(description="For the whole node, where it has no cost by the hour")
    valid_from: datetime
    valid_until: datetime | None


@router.get("/node-costs", summary="What each node costs", responses=documented(Rows[NodeCostRow]))
async def get_node_costs(
    respond: Respond, history: Annotated[bool, Query(description="Every record, not only those that hold now")] = False
) -> Response:
    return await respond(lambda reader: node_costs(reader, history))
