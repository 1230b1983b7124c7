"""The FastAPI app, which finds its routes in `fleetmeter_api.routes`."""

import importlib
import pkgutil
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from fleetmeter_api import auth, routes
from fleetmeter_api.alert_monitor import monitoring
from fleetmeter_api.key_uses import KeyUses
from fleetmeter_api.report_runner import ReportRunner
from fleetmeter_core.errors import BadFile, Conflict, FleetmeterError, Forbidden, NotFound
from fleetmeter_core.settings import Settings
from fleetmeter_warehouse.ledger import Ledger
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.reader import TooLarge

# It checks nothing, which is the guard's job, but tells OpenAPI how a key travels.
_KEY = HTTPBearer(scheme_name="key", description="From `fleetmeter key create`, once any key exists", auto_error=False)
_STATUSES = {BadParameter: 422, BadFile: 422, TooLarge: 422, Forbidden: 403, NotFound: 404, Conflict: 409}


class Problem(BaseModel):
    detail: str = Field(examples=["tz: 'Paris' is not a time zone. Use a name such as Europe/Budapest."])


def create_app(settings: Settings) -> FastAPI:
    app = FastAPI(
        title="Fleetmeter",
        summary="Who used which GPU, what it cost, and how fast it was",
        version=version("fleetmeter"),
        dependencies=[Depends(auth.guard), Depends(_KEY)],
        responses={"4XX": {"model": Problem, "description": "Refused, with the cause"}},
        exception_handlers={RequestValidationError: _name_bad_parameters, FleetmeterError: _name_the_cause},
        # FastAPI's own route would ask for a key, which the page at /docs has no way to send.
        openapi_url=None,
        docs_url=None,
        redoc_url=None,
    )
    app.state.settings = settings
    app.state.ledger = Ledger(settings)
    app.state.reports = ReportRunner(app.state.ledger, settings.api)
    app.state.key_uses = KeyUses(app.state.ledger)
    app.state.roles_by_route = {}
    for module in pkgutil.iter_modules(routes.__path__):
        router = importlib.import_module(f"{routes.__name__}.{module.name}").router
        for route in router.routes:
            if isinstance(route, APIRoute) and route.include_in_schema:
                roles = app.state.roles_by_route[f"{min(route.methods or ())} {route.path_format}"] = auth.roles_of(
                    route
                )
                route.openapi_extra = (route.openapi_extra or {}) | {"x-roles": roles or []}
        app.include_router(router)
    # Last, since it needs the coordinator and the pipeline's watch, which other routers start.
    app.include_router(APIRouter(lifespan=monitoring))
    return app


async def _name_bad_parameters(request: Request, error: RequestValidationError) -> JSONResponse:
    problems = (f"{fault['loc'][:2][-1]}: {fault['msg']}." for fault in error.errors())
    return JSONResponse({"detail": " ".join(dict.fromkeys(problems))}, 422)


async def _name_the_cause(request: Request, error: FleetmeterError) -> JSONResponse:
    """Anything but the request itself, such as a full disk or S3 being down, is the server's trouble."""
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)
    return JSONResponse({"detail": f"file: {error}" if isinstance(error, BadFile) else str(error)}, status)
