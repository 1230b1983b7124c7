"""The dashboard's files, which hold no data, and the route that tells it who is looking."""

from datetime import datetime
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from fleetmeter_api import auth
from fleetmeter_api.answers import refuse_stray_parameters
from fleetmeter_core.events.admission import Role

_HEADERS = {
    # With Trusted Types and no policy, the browser refuses every way of turning a string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # The browser asks whether a file has changed, so an upgrade never mixes old modules with new ones.
    "Cache-Control": "no-cache",
}
_PUBLIC: dict[str, Any] = {"dependencies": [Depends(auth.public)], "include_in_schema": False}

_files = StaticFiles(packages=[("fleetmeter_api", "dashboard")])

router = APIRouter()


class ViewerRow(BaseModel):
    role: Role = Field(description="The key's role. Until the first key exists, everyone on this machine is an admin")
    tenant: str | None = Field(description="The only tenant that this key may see", examples=["acme"])
    key_id: str | None = Field(examples=["fm_3fa09c41d2"])
    user: str | None
    expires_at: datetime | None = Field(description="When the key stops working, by its expiry or by a rotation")
    routes: list[str] = Field(description="Those that the key may use", examples=[["GET /v1/usage", "POST /v1/keys"]])
    currency: str = Field(examples=["USD"])
    billing_timezone: str = Field(examples=["UTC"])
    banner: str | None = Field(description="A line to show on every page, from the settings")


@router.get("/", **_PUBLIC)
async def page(request: Request) -> Response:
    return await static_file("index.html", request)


@router.get("/static/{path:path}", **_PUBLIC)
async def static_file(path: str, request: Request) -> Response:
    response = await _files.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response


@router.get("/v1/viewer", dependencies=[Depends(refuse_stray_parameters)], tags=["keys"], summary="Who is asking")
async def who_is_asking(viewer: auth.Viewer, request: Request) -> ViewerRow:
    """What the key may see and do, and the units that figures come in."""
    settings, billing = request.app.state.settings, request.state.billing
    return ViewerRow(
        role=viewer.role,
        tenant=viewer.tenant,
        key_id=viewer.key_id,
        user=viewer.user,
        expires_at=getattr(viewer, "expires_at", None),
        routes=sorted(name for name, roles in request.app.state.roles_by_route.items() if viewer.role in (roles or ())),
        currency=billing.currency,
        billing_timezone=billing.timezone,
        banner=settings.api.banner,
    )
