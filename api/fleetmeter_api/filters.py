"""The parameters that choose and group calls."""

from typing import Annotated

from fastapi import Depends, Query

from fleetmeter_api import auth
from fleetmeter_api.answers import Range
from fleetmeter_core.events.traffic import Outcome
from fleetmeter_warehouse.reports.buckets import BUCKETS_MAX, Bucket
from fleetmeter_warehouse.reports.selection import DIMENSIONS, Filters, Selection

FILTER_VALUES_MAX = 100

Values = Annotated[list[str] | None, Query(max_length=FILTER_VALUES_MAX, description="Only these. It may be repeated")]
By = Annotated[
    str,
    Query(description=f"Any of {', '.join(DIMENSIONS)}, with commas between. Empty for none", examples=["node,model"]),
]
Buckets = Annotated[
    Bucket | None, Query(description=f"A row for each of these that has calls. The range may hold {BUCKETS_MAX:,}")
]


async def _selection(
    viewer: auth.Viewer,
    period: Range,
    tenant: Values = None,
    job: Values = None,
    node: Values = None,
    provider: Values = None,
    model: Values = None,
    outcome: Annotated[list[Outcome] | None, Query(max_length=FILTER_VALUES_MAX)] = None,
) -> Selection:
    for asked in tenant or ():
        auth.confine(viewer, asked)
    tenant = tenant if viewer.tenant is None else [viewer.tenant]
    given = {"tenant": tenant, "job": job, "node": node, "provider": provider, "model": model, "outcome": outcome}
    return Selection(period, Filters.of(given))


Selected = Annotated[Selection, Depends(_selection)]
