"""The parameters that choose and group calls. There is a filter for each dimension."""

import inspect
from typing import Annotated, Any, Literal

from fastapi import Depends, Query, Request

from fleetmeter_api import auth
from fleetmeter_api.answers import Range
from fleetmeter_core.dimensions import DIMENSION_LIST, REPORTED, Dimension, tag_name
from fleetmeter_warehouse.reports.buckets import BUCKETS_MAX, Bucket
from fleetmeter_warehouse.reports.ranges import BadParameter
from fleetmeter_warehouse.reports.selection import Filters, Selection

FILTER_VALUES_MAX = 100

By = Annotated[
    str,
    Query(description=f"Any of {DIMENSION_LIST}, with commas between. Empty for none", examples=["user,tag.project"]),
]
Buckets = Annotated[
    Bucket | None, Query(description=f"A row for each of these that has calls. The range may hold {BUCKETS_MAX:,}")
]


def value_type(dimension: Dimension) -> Any:
    return Literal[dimension.choices] if dimension.choices else str


def _parameter(name: str, value: Any, description: str, example: str) -> inspect.Parameter:
    query = Query(None, max_length=FILTER_VALUES_MAX, description=description, examples=[[example]])
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=query, annotation=list[value] | None)


async def _filters(request: Request, **given: list[str] | None) -> Filters:
    for name in request.query_params:
        if tag_name(name) is not None:
            given[name] = values = request.query_params.getlist(name)
            if len(values) > FILTER_VALUES_MAX:
                raise BadParameter("tag", f"a filter may have {FILTER_VALUES_MAX} values.")
    return Filters.of(given)


# FastAPI reads a dependency's parameters from its signature.
_filters.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY, annotation=Request),
        *(
            _parameter(name, value_type(dimension), "Only these. It may be repeated", dimension.example)
            for name, dimension in REPORTED.items()
        ),
        _parameter("tag", str, "Only calls with this tag. `tag.project=atlas` says the same", "project=atlas"),
    ]
)
# For a route that no tenant's key may use.
AnyFilters = Annotated[Filters, Depends(_filters)]


async def _confined(viewer: auth.Viewer, filters: AnyFilters) -> Filters:
    values = dict(filters.values)
    for asked in values.get("tenant", ()):
        auth.confine(viewer, asked)
    return filters if viewer.tenant is None else Filters(tuple((values | {"tenant": (viewer.tenant,)}).items()))


# A tenant's key gets that tenant's filter, whatever it asks for.
ViewersFilters = Annotated[Filters, Depends(_confined)]


async def _selection(period: Range, filters: ViewersFilters) -> Selection:
    return Selection(period, filters)


Selected = Annotated[Selection, Depends(_selection)]
