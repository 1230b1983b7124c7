"""Every route in the OpenAPI document, with every role. A route that has no rule here fails."""

import re
from typing import get_args

import pytest

from fleetmeter_core.events.admission import TENANT_ROLES, Role
from tests.administration.apis import Asker
from tests.support.books import mint_key

READERS = {"admin", "finance", "read-only"}
RULES = [
    (None, "GET /healthz"),
    (
        {*READERS, "tenant", "tenant-admin"},
        """GET /v1/billing, GET /v1/budgets, GET /v1/calls, GET /v1/export, GET /v1/retries, GET /v1/speed,
        GET /v1/statement, GET /v1/forecast, GET /v1/explain, GET /v1/usage, GET /v1/viewer, GET /v1/occupancy,
        GET /v1/alerts""",
    ),
    ({*READERS, "tenant-admin"}, "GET /v1/keys"),
    (
        READERS,
        """GET /metrics, GET /v1/adjustments, GET /v1/audit, GET /v1/caps, GET /v1/diagnosis, GET /v1/gpu-cost,
        GET /v1/gpu-work, GET /v1/node-costs, GET /v1/node-costs/{node}, GET /v1/nodes, GET /v1/pipeline, GET /v1/roles,
        GET /v1/size, GET /v1/tenants, GET /v1/tenants/{tenant}, GET /v1/terms/{tenant}, GET /v1/throttles,
        GET /v1/fx, GET /v1/prices, GET /v1/reassignments, POST /v1/reconcile, GET /v1/gpus, GET /v1/receivers""",
    ),
    (
        {"admin", "finance"},
        """POST /v1/adjustments, DELETE /v1/adjustments/{entry}, PATCH /v1/billing, PUT /v1/budgets, DELETE /v1/budgets,
        POST /v1/closings, PUT /v1/cost-centers/{tenant}, PUT /v1/fx/{currency}, DELETE /v1/fx/{currency},
        PUT /v1/markups/{tenant}, POST /v1/node-costs/import, PUT /v1/node-costs/{node}, POST /v1/prices,
        POST /v1/prices/adopt, POST /v1/prices/import, POST /v1/reassignments, DELETE /v1/reassignments/{id},
        PUT /v1/server-gpus/{node}, POST /v1/reconcile/book""",
    ),
    ({"admin", "tenant-admin"}, "POST /v1/keys, DELETE /v1/keys/{id}, POST /v1/keys/{id}/rotate"),
    ({"admin", "node"}, "POST /v1/events"),
    ({"admin", "node", "tenant", "tenant-admin"}, "POST /v1/traces, POST /v1/ingest/litellm"),
    (
        {"admin"},
        """POST /v1/imports, DELETE /v1/imports/{id}, POST /v1/imports/undo, POST /v1/profiles,
        PATCH /v1/tenants/{tenant}, POST /v1/erasures, POST /v1/receivers, DELETE /v1/receivers/{id},
        POST /v1/alerts/test""",
    ),
]
ROLES_BY_ROUTE = {route.strip(): roles for roles, routes in RULES for route in routes.split(",")}


@pytest.fixture(scope="module")
def holders(admin, books):
    keys = {role: mint_key(role, tenant="acme" if role in TENANT_ROLES else None) for role in get_args(Role)}
    books.store(*(key for key, _ in keys.values()))
    return {role: Asker(admin.client, secret) for role, (_, secret) in keys.items()}


@pytest.fixture(scope="module")
def documented(admin):
    paths = admin.client.get("/openapi.json").json()["paths"]
    return {f"{method.upper()} {path}": about for path, methods in paths.items() for method, about in methods.items()}


def knock(holder, route):
    """With a field that no route has, so that a request that is let in changes nothing."""
    return holder.send(re.sub(r"\{\w+\}", "x", route), file=b"", unheard_of=1)


def test_every_route_has_a_rule_and_documents_it(documented):
    assert {route: set(about["x-roles"]) or None for route, about in documented.items()} == ROLES_BY_ROUTE


@pytest.mark.parametrize("role", get_args(Role))
def test_a_role_is_let_into_its_routes_and_no_other(holders, documented, books, role):
    version = books.snapshot().version
    statuses = {route: knock(holders[role], route).status_code for route in documented}
    allowed = {route for route, roles in ROLES_BY_ROUTE.items() if roles and role in roles}
    assert {route for route, status in statuses.items() if status != 403} == allowed | {"GET /healthz"}
    assert max(statuses.values()) < 500 and 401 not in statuses.values()
    assert books.snapshot().version == version
    if "GET /v1/viewer" in allowed:
        assert set(holders[role]("GET /v1/viewer")["routes"]) == allowed


def test_without_a_valid_key_only_the_health_check_answers(admin, documented):
    stranger = Asker(admin.client, "fm_guess")
    assert [route for route in documented if knock(stranger, route).status_code != 401] == ["GET /healthz"]


def test_a_wrong_request_to_any_route_names_the_field(admin, documented):
    without_fields = {route for route, roles in ROLES_BY_ROUTE.items() if not roles or "node" in roles}
    for route in documented.keys() - without_fields - {"GET /metrics"}:
        reply = knock(admin, route)
        assert reply.status_code == 422, route
        assert re.match(r"'?\w+'?: ", reply.json()["detail"]), route
