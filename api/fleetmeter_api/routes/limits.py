"""Budgets, caps, nodes and roles as the coordinator sees them now, and how the caps came to be."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec
import pyarrow as pa
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from fleetmeter_api import auth
from fleetmeter_api.answers import Money, Range, Respond, Rows, documented
from fleetmeter_control.coordinator import Coordinator
from fleetmeter_control.coordinator.roles import RoleName, RoleState
from fleetmeter_core.events.admission import Period
from fleetmeter_warehouse.reports.caps import Bucket, cap_history, throttle_counts
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange
from fleetmeter_warehouse.reports.reader import Answer
from fleetmeter_warehouse.schema import TIME

router = APIRouter(tags=["limits"])

_CAPS = pa.schema(
    {"credential": pa.string(), "cap": pa.int64(), "ceiling": pa.int64(), "changed_at": TIME, "reason": pa.string()}
    | {"in_flight": pa.int64(), "waiting": pa.int64(), "slots": pa.int64(), "out_of_money": pa.bool_()}
)
_SERVER = pa.struct(
    {"upstream": pa.string(), "kind": pa.string(), "state": pa.string()}
    | {"slots": pa.int64(), "slots_in_use": pa.int64(), "out_of_money": pa.bool_()}
)
_NODES = pa.schema(
    {"node": pa.string(), "models": pa.list_(pa.string()), "slots": pa.int64(), "slots_in_use": pa.int64()}
    | {"queue_depth": pa.int64(), "last_seen_at": TIME, "alive": pa.bool_(), "servers": pa.list_(_SERVER)}
)
_ROLES = pa.schema(
    {"role": pa.string(), "name": pa.string(), "state": pa.string()}
    | {"last_seen_at": TIME, "clock_offset_s": pa.float64(), "url": pa.string()}
)


class BudgetRow(BaseModel):
    tenant: str
    job: str | None
    per: Period
    limit: Money
    spent: Money = Field(description="In this period, with the calls that are still on their way to the ledger")
    held: Money = Field(description="The most that the calls in flight can cost, and those of a proxy that has died")
    remaining: Money
    resets_at: datetime | None
    user: str | None
    key_id: str | None


class CapRow(BaseModel):
    """With `history`, a row is a change, and has only its credential, cap, time and reason."""

    credential: str
    cap: int = Field(description="How many calls the whole fleet may have in flight")
    ceiling: int | None = None
    changed_at: datetime | None
    reason: Literal["429", "5xx", "recovery"] | None
    in_flight: int | None = None
    waiting: int | None = None
    slots: int | None = Field(None, description="Its upstreams' own `slots` together, which hold beside the cap")
    out_of_money: bool | None = Field(None, description="It was refused for lack of money, and not served since")


class CapsAnswer(Rows[CapRow]):
    start: int = Field(description="Where a cap stands before its first change")


class ThrottleRow(BaseModel):
    bucket: datetime
    provider: str
    credential: str | None = Field(description="Null for a local server")
    status: int
    count: int


class ServerRow(BaseModel):
    upstream: str
    kind: str = Field(description="llama.cpp, ollama, vllm, sglang, tgi, tensorrt-llm or other")
    state: str = Field(description="starting, up, resting after failed calls, or down after a failed check")
    slots: int | None
    slots_in_use: int
    out_of_money: bool


class NodeRow(BaseModel):
    node: str
    models: list[str]
    slots: int | None = Field(description="Null for a node that only relays remote calls")
    slots_in_use: int
    queue_depth: int
    last_seen_at: datetime
    alive: bool
    servers: list[ServerRow]


class RoleRow(BaseModel):
    role: RoleName
    name: str = Field(description="It stays the same through restarts. Empty in the row that says that no worker runs")
    state: RoleState
    last_seen_at: datetime | None
    clock_offset_s: float | None = Field(description="How far a proxy's machine is ahead of the fleet's time")
    url: str | None = Field(description="Where a live proxy listens")


def _in_billing_zone(request: Request) -> TimeRange:
    return TimeRange(zone=request.state.billing.zone)


@router.get("/v1/budgets", summary="Budgets, and what is left of them", responses=documented(Rows[BudgetRow]))
async def budgets(request: Request, viewer: auth.Viewer, respond: Respond, tenant: str | None = None) -> Response:
    coordinator: Coordinator = request.app.state.coordinator
    rows = await coordinator.budget_rows(auth.confine(viewer, tenant))
    return await respond(lambda _: rows, _in_billing_zone(request))


@router.get("/v1/caps", summary="Each remote credential's cap", responses=documented(CapsAnswer))
async def caps(
    request: Request,
    period: Range,
    respond: Respond,
    history: Annotated[bool, Query(description="The changes in the range, after the last one before it")] = False,
) -> Response:
    extras = {"start": request.app.state.settings.aimd.start}
    if history:
        return await respond(lambda reader: Answer(cap_history(reader, period), extras), period)
    if period.since or period.until:
        raise BadParameter("history", "must be true with since or until. Without it the caps are those of now.")
    coordinator: Coordinator = request.app.state.coordinator
    await coordinator.watch()
    rows = pa.Table.from_pylist([status._asdict() for status in (await coordinator.fleet_state()).credentials], _CAPS)
    return await respond(lambda _: Answer(rows, extras), period)


@router.get("/v1/throttles", summary="429s and 5xxs over time", responses=documented(Rows[ThrottleRow]))
async def throttles(period: Range, respond: Respond, bucket: Bucket = "hour") -> Response:
    return await respond(lambda reader: throttle_counts(reader, period, bucket), period)


@router.get("/v1/nodes", summary="The nodes, by their proxies' last heartbeats", responses=documented(Rows[NodeRow]))
async def nodes(request: Request, respond: Respond) -> Response:
    coordinator: Coordinator = request.app.state.coordinator
    listed = [
        node._asdict() | {"servers": [msgspec.structs.asdict(server) for server in node.servers]}
        for node in (await coordinator.fleet_state()).nodes
    ]
    rows = pa.Table.from_pylist(listed, _NODES)
    return await respond(lambda _: rows, _in_billing_zone(request))


@router.get("/v1/roles", summary="Who is alive", responses=documented(Rows[RoleRow]))
async def roles(request: Request, respond: Respond) -> Response:
    """Each proxy, model server, shipper, worker and API. One that has died or stalled shows within 20 s."""
    coordinator: Coordinator = request.app.state.coordinator
    rows = pa.Table.from_pylist(list(map(msgspec.structs.asdict, (await coordinator.fleet_state()).roles)), _ROLES)
    return await respond(lambda _: rows, _in_billing_zone(request))
