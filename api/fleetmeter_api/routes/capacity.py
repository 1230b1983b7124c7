"""Why a node is slow, what retries cost, and how many nodes to buy."""

import inspect
from dataclasses import fields
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response

from fleetmeter_api import auth
from fleetmeter_api.answers import Range, Respond, Rows, documented
from fleetmeter_core.capacity.question import Question
from fleetmeter_core.capacity.verdicts import Diagnosis
from fleetmeter_warehouse.reports.capacity.diagnosis import diagnosis
from fleetmeter_warehouse.reports.capacity.queries import table_of
from fleetmeter_warehouse.reports.capacity.retries import GROUPS, Cache, Retries, parse_groups, retries
from fleetmeter_warehouse.reports.capacity.size import Sizing, size

router = APIRouter(tags=["capacity"])


class RetriesAnswer(Rows[Retries]):
    caches: list[Cache]


async def _question(**options: Any) -> Question:
    return Question(**options)


# FastAPI reads a dependency's parameters from its signature.
_question.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter(
            option.name, inspect.Parameter.KEYWORD_ONLY, default=Query(None, **option.metadata), annotation=option.type
        )
        for option in fields(Question)
    ]
)


@router.get("/v1/diagnosis", responses=documented(Rows[Diagnosis]), summary="Why a node is slow")
async def get_diagnosis(period: Range, respond: Respond, node: str | None = None, model: str | None = None) -> Response:
    """A verdict for each local model on each node, worst first. Without `since`, of the week up to the newest call."""
    return await respond(lambda reader: diagnosis(reader, period, node, model), period)


@router.get("/v1/retries", responses=documented(RetriesAnswer), summary="What retries cost")
async def get_retries(
    period: Range,
    respond: Respond,
    viewer: auth.Viewer,
    by: Annotated[str, Query(description="Any of these three")] = ",".join(GROUPS),
    tenant: str | None = None,
) -> Response:
    """Most retries first. Without `since`, of the week up to the newest call."""
    groups, tenant = parse_groups(by), auth.confine(viewer, tenant)
    return await respond(lambda reader: retries(reader, period, groups, tenant), period)


@router.get("/v1/size", responses=documented(Rows[Sizing]), summary="How many nodes a workload needs")
async def get_size(period: Range, respond: Respond, question: Annotated[Question, Depends(_question)]) -> Response:
    """One row. It simulates the queue, which may take a few seconds."""
    return await respond(lambda reader: table_of(Sizing, [size(reader, period, question)]), period)
