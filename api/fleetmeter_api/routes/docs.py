"""The OpenAPI page. Its scripts come from a package, so it works offline."""

from importlib.resources import files as package_files
from typing import Literal

from fastapi import APIRouter, Depends, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse

from fleetmeter_api import auth

router = APIRouter(dependencies=[Depends(auth.public)], include_in_schema=False)


@router.get("/docs")
async def page() -> HTMLResponse:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Fleetmeter API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
    )


@router.get("/openapi.json")
def document(request: Request) -> JSONResponse:
    return JSONResponse(request.app.openapi())


@router.get("/docs/{name}")
async def asset(name: Literal["swagger-ui-bundle.js", "swagger-ui.css"]) -> FileResponse:
    return FileResponse(str(package_files("fastapi_offline") / "static" / name))
