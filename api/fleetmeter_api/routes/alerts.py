"""The open alerts, and the list of receivers. Changes to those are operations."""

from datetime import datetime
from functools import partial

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, Field

from fleetmeter_api import auth
from fleetmeter_api.answers import REPORT_HEADERS, Respond, Rows, documented, refuse_stray_parameters
from fleetmeter_api.operation_schemas import json_responses
from fleetmeter_control.alerts.receivers import receiver_list
from fleetmeter_core.alerts.alert import Alert, worst_first
from fleetmeter_core.events.receivers import ReceiverFormat
from fleetmeter_warehouse.reports.ranges import TimeRange

router = APIRouter(prefix="/v1")


class OpenAlerts(msgspec.Struct):
    alerts: list[Alert]


class ReceiverRow(BaseModel):
    id: str
    name: str | None
    format: ReceiverFormat
    url: str | None = Field(description="Only for an admin, and of Slack's only the host")
    waiting: int = Field(description="Messages that it has yet to take")
    delivered_at: datetime | None = Field(description="When it last took one")
    failure: str | None = Field(description="Why the last attempt failed, if it did")


@router.get(
    "/alerts",
    summary="What is wrong now",
    tags=["alerts"],
    dependencies=[Depends(refuse_stray_parameters)],
    openapi_extra={"responses": json_responses(OpenAlerts)},
)
async def open_alerts(request: Request, viewer: auth.Viewer, tenant: str | None = None) -> Response:
    """Worst first, with or without a receiver. A tenant's key sees those about its own budgets and spend."""
    tenant = auth.confine(viewer, tenant)
    alerts = (alert for alert in await request.app.state.alerts.open_alerts() if tenant in (None, alert.tenant))
    body = msgspec.json.encode(OpenAlerts(worst_first(alerts)))
    return Response(body, headers=REPORT_HEADERS, media_type="application/json")


@router.get("/receivers", summary="Where alerts go", tags=["receivers"], responses=documented(Rows[ReceiverRow]))
async def receivers(request: Request, respond: Respond) -> Response:
    report = partial(receiver_list, with_urls=request.state.holder.role == "admin")
    return await respond(report, TimeRange(zone=request.state.billing.zone))
