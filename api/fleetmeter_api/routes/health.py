"""The pipeline's health: for a load balancer, for Prometheus and for people."""

import contextlib
import importlib
import logging
import pkgutil
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.datastructures import State
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from pydantic import BaseModel, Field

from fleetmeter_api import auth, metrics
from fleetmeter_api.answers import Range, refuse_stray_parameters
from fleetmeter_api.pipeline import Pipeline, Unit, watching
from fleetmeter_core.clock import Pulse
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.reports.rejects import latest_rejects, rejects_by_reason

REJECTS_SHOWN_MAX = 20
REJECTS_ASKED_MAX = 1_000

log = logging.getLogger(__name__)


class Health(BaseModel):
    healthy: bool
    problem: str | None = Field(description="Why the pipeline is stuck")


class LogLag(BaseModel):
    log: str = Field(examples=["kafka/fleetmeter.events/3"])
    waiting: int = Field(description="What the log holds that has not gone on")
    unit: Unit = Field(description="records for a Kafka partition, bytes for a partition of the spool")
    stalled_s: float = Field(description="How long something has been waiting while the reader stood still")


class RejectReason(BaseModel):
    reason: str
    rejects: int
    last_rejected_at: datetime


class RejectRow(BaseModel):
    rejected_at: datetime
    reason: str
    origin: str
    fields: str | None = Field(description="The line's known fields, as JSON")


class PipelineReport(Health):
    kafka_error: str | None
    committed_at: datetime = Field(description="When the ledger last changed. An idle pipeline commits nothing")
    lags: list[LogLag]
    rejects: int = Field(description="Lines that were set aside in the range")
    rejects_by_reason: list[RejectReason] = Field(description=f"The {REJECTS_SHOWN_MAX} most common reasons")
    latest_rejects: list[RejectRow]
    matching_rejects: int = Field(description="How many `latest_rejects` would have without a limit")


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


@contextlib.asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with watching(app.state.settings, app.state.ledger) as app.state.pipeline:
        yield


router = APIRouter(tags=["health"], lifespan=_lifespan)
_collectors = [importlib.import_module(f"{metrics.__name__}.{m.name}") for m in pkgutil.iter_modules(metrics.__path__)]


@router.get("/healthz", dependencies=[Depends(auth.public)], responses={503: {"model": Health}}, summary="Health")
async def health(request: Request, response: Response) -> Health:
    """503 while Kafka or the ledger is unavailable, events have stood still for a minute, or no API coordinates.

    A standby is healthy, and so is an idle pipeline.
    """
    state = request.app.state
    try:
        problem = (await state.pipeline.look()).problem or state.coordinator.problem or _shipper_problem(state)
    except FleetmeterError, OSError:
        problem = "The ledger or the spool cannot be read."
    response.status_code = 503 if problem else 200
    return Health(healthy=problem is None, problem=problem)


def _shipper_problem(state: State) -> str | None:
    shipper: Pulse | None = getattr(state, "shipper", None)
    return "This API's shipper has stalled." if shipper and shipper.has_stalled else None


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}, summary="Metrics")
async def prometheus_metrics(request: Request) -> Response:
    """Lag, spool size, rejects and commit age, in Prometheus's text format."""
    families: list[Metric] = []
    for collector in _collectors:
        try:
            families += await collector.collect(request.app)
        except (FleetmeterError, HTTPException) as error:
            log.warning("/metrics leaves out %s: %s", collector.__name__, error)
    return Response(generate_latest(_Collected(families)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/pipeline", dependencies=[Depends(refuse_stray_parameters)], summary="Lag and rejects")
async def pipeline_report(
    request: Request,
    period: Range,
    search: Annotated[str, Query(description="Only the latest rejects with this text, in any case")] = "",
    limit: Annotated[int, Query(ge=1, le=REJECTS_ASKED_MAX, description="Of the latest rejects")] = REJECTS_SHOWN_MAX,
) -> PipelineReport:
    """What is waiting now, and the lines that were set aside in the range."""

    def rejects(reader: Reader) -> dict[str, Any]:
        reasons = rejects_by_reason(reader, period, REJECTS_SHOWN_MAX).to_pylist()
        latest = latest_rejects(reader, period, limit, search).to_pylist()
        return {
            "rejects": reasons[0]["total"] if reasons else 0,
            "rejects_by_reason": reasons,
            "latest_rejects": latest,
            "matching_rejects": latest[0]["matching"] if latest else 0,
        }

    pipeline: Pipeline = await request.app.state.pipeline.look()
    return PipelineReport(
        healthy=pipeline.problem is None,
        problem=pipeline.problem,
        kafka_error=pipeline.kafka_error,
        committed_at=pipeline.snapshot.committed_at,
        lags=[LogLag(**asdict(lag)) for lag in pipeline.lags],
        **await request.app.state.reports.run(rejects),
    )
