"""Who changed what, when and why."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from fleetmeter_api.answers import Range, Respond, Rows, documented
from fleetmeter_core.events.registry import CONTROL_TYPES
from fleetmeter_warehouse.reports.audit import audit

router = APIRouter(prefix="/v1", tags=["finance"])


class AuditRow(BaseModel):
    made_at: datetime
    actor: str | None = Field(description="A login and a host, or a key's id. Null for a change stored in format 1")
    type: str = Field(examples=["budget"])
    subject: str | None = Field(examples=["tenant=acme per=month"])
    before: str | None = Field(description="The value that it replaced, as JSON", examples=['{"limit":"500"}'])
    after: str | None = Field(examples=['{"limit":"800"}'])
    reason: str | None
    id: str


@router.get("/audit", summary="Who changed what", responses=documented(Rows[AuditRow]))
async def get_audit(
    period: Range,
    respond: Respond,
    type: Annotated[str | None, Query(description=f"One of {', '.join(CONTROL_TYPES)}")] = None,
    actor: str | None = None,
    search: Annotated[str | None, Query(description="Text, in any case, in the subject, a value or the reason")] = None,
) -> Response:
    """Oldest first."""
    return await respond(lambda reader: audit(reader, period, type, actor, search), period)
