"""Why a node is slow, what retries cost, and how many nodes to buy."""

import inspect
from dataclasses import fields
from typing import Annotated, Any, cast

from fastapi import APIRouter, Depends, Query, Response
from pydantic import create_model

from fleetmeter_api.answers import Range, Respond, Rows, documented
from fleetmeter_api.filters import By, Selected
from fleetmeter_api.rows import Dimensions
from fleetmeter_core.capacity.question import Question
from fleetmeter_core.capacity.verdicts import Diagnosis
from fleetmeter_warehouse.reports.capacity.diagnosis import diagnosis
from fleetmeter_warehouse.reports.capacity.queries import table_of
from fleetmeter_warehouse.reports.capacity.retries import DEFAULT_BY, Cache, Retries, parse_groups, retries
from fleetmeter_warehouse.reports.capacity.size import Sizing, size

router = APIRouter(tags=["capacity"])


RetriesRow = create_model(
    "RetriesRow", __base__=Dimensions, **cast(Any, {field.name: (field.type, ...) for field in fields(Retries)})
)


class RetriesAnswer(Rows[RetriesRow]):  # type: ignore[valid-type]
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
async def get_retries(selection: Selected, respond: Respond, by: By = DEFAULT_BY) -> Response:
    """Most retries first. Without `since`, of the week up to the newest call."""
    groups = parse_groups(by)
    return await respond(lambda reader: retries(reader, selection, groups), selection.period)


@router.get("/v1/size", responses=documented(Rows[Sizing]), summary="How many nodes a workload needs")
async def get_size(period: Range, respond: Respond, question: Annotated[Question, Depends(_question)]) -> Response:
    """One row. It simulates the queue, which may take a few seconds."""
    return await respond(lambda reader: table_of(Sizing, [size(reader, period, question)]), period)
