"""The rows of usage, speed and calls, as OpenAPI describes them."""

from datetime import datetime
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, Field, create_model

from fleetmeter_api.answers import Money, Rows
from fleetmeter_api.filters import value_type
from fleetmeter_core.dimensions import COST_CENTER, REPORTED
from fleetmeter_warehouse.catalog import views
from fleetmeter_warehouse.kinds import call
from fleetmeter_warehouse.reports.speed import PERCENTS
from fleetmeter_warehouse.rollups import FIGURES
from fleetmeter_warehouse.schema import COUNTS, MONEY, TAGS, TIME

_TYPES: dict[pa.DataType, Any] = {
    pa.string(): str,
    pa.int64(): int,
    pa.float64(): float,
    pa.bool_(): bool,
    TIME: datetime,
    MONEY: Money,
    TAGS: dict[str, str],
    COUNTS: dict[str, int],
}
_TYPICAL = {"queued_ms": 3.1, "first_token_ms": 212.0, "prompt_tps": 1830.0, "decode_tps": 41.7}


def _dimension_fields() -> dict[str, Any]:
    comments = views()["calls"].column_comments | {COST_CENTER: "The tenant's cost centre when the call ended"}
    return {
        name: (value_type(dimension) | None, Field(None, description=comments[name], examples=[dimension.example]))
        for name, dimension in REPORTED.items()
    }


Dimensions: Any = create_model(
    "Dimensions",
    __doc__="A row has only the dimensions that `by` asks for. A tag's is named as it is there, such as `tag.project`.",
    **_dimension_fields(),
)


class Group(Dimensions):  # type: ignore[misc]
    bucket: datetime | None = Field(None, description="The bucket's start", examples=["2026-12-01T00:00:00+01:00"])


class UsageTotal(BaseModel):
    calls: int = Field(examples=[1240])
    input_tokens: int = Field(description="Cached and cache-write tokens included", examples=[2_480_000])
    cached_tokens: int = Field(examples=[1_900_000])
    cache_write_tokens: int = Field(examples=[0])
    output_tokens: int = Field(description="Reasoning included", examples=[96_000])
    reasoning_tokens: int = Field(examples=[12_000])
    seconds: float = Field(description="From send to end, added up", examples=[3120.5])
    cost: Money | None = Field(description="Of the calls that have a price. Null if none has")
    unpriced_calls: int = Field(description="How many calls the cost leaves out", examples=[0])


class UsageRow(UsageTotal, Group):
    pass


class UsageAnswer(Rows[UsageRow]):
    total: UsageTotal = Field(description="Of all rows, those that `top` leaves out too")


def _figure_fields(figure: str) -> dict[str, Any]:
    def field(description: str) -> Any:
        return float | None, Field(None, description=description, examples=[_TYPICAL[figure]])

    return {
        f"{figure}_count": (int | None, Field(None, description="How many calls measured it", examples=[140])),
        f"{figure}_mean": field("Null where no call measured it"),
        **{f"{figure}_p{percent}": field("Within 1.5%") for percent in PERCENTS},
    }


def _call_fields() -> dict[str, Any]:
    types = {column.name: _TYPES[column.type] for column in call.KIND.schema} | {"seconds": float}
    # The view shows this as `seconds`.
    del types["summed_microseconds"]
    comments = views()["calls"].column_comments
    return {name: (kind | None, Field(description=comments[name])) for name, kind in types.items()}


SpeedRow = create_model(
    "SpeedRow",
    __base__=Group,
    calls=(int, Field(examples=[180])),
    concurrency_mean=(float | None, Field(description="Calls on the node while one ran", examples=[2.5])),
    **{name: field for figure in FIGURES for name, field in _figure_fields(figure).items()},
)
CallRow = create_model("CallRow", **_call_fields())


class SpeedAnswer(Rows[SpeedRow]):  # type: ignore[valid-type]
    pass


class CallsAnswer(Rows[CallRow]):  # type: ignore[valid-type]
    next_cursor: str | None = Field(description="The `cursor` of the next page. Null on the last")
