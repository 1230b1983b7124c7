"""The list of keys. Changes to them are operations."""

from dataclasses import dataclass
from datetime import datetime

from fastapi import APIRouter, Depends, Request, Response

from fleetmeter_api import auth
from fleetmeter_api.answers import Respond, Rows, documented
from fleetmeter_warehouse.reports.keys import KeyState, key_list
from fleetmeter_warehouse.reports.ranges import TimeRange

router = APIRouter(prefix="/v1", tags=["keys"])


@dataclass
class KeyRow(KeyState):
    """`last_used_at` is the end of its last stored call or, to within ten minutes, its last request to an API."""

    last_used_at: datetime | None


@router.get(
    "/keys",
    summary="The keys, and when each was last used",
    dependencies=[Depends(auth.Allow("tenant-admin"))],
    responses=documented(Rows[KeyRow]),
)
async def get_keys(request: Request, respond: Respond, tenant: str | None = None) -> Response:
    """Oldest first, the revoked ones too. A tenant-admin key sees those of its tenant."""
    tenant = auth.confine(request.state.holder, tenant)
    return await respond(lambda reader: key_list(reader, tenant), TimeRange(zone=request.state.billing.zone))
