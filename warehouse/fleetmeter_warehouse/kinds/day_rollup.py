"""Sums over much of a past day's calls. A file has one set of keys, and the other columns are null."""

import pyarrow as pa

from fleetmeter_warehouse.rollups import HISTOGRAMS, MEANS, START, USAGE, rollup_schema
from fleetmeter_warehouse.schema import Kind, column

_FEW = ("tenant", "node", "provider", "model", "outcome")
TAG_VALUE = column("tag_value", pa.string(), "The value of the one tag that a day rollup is by")
SCHEMA = rollup_schema((*_FEW, "job", "user", "key_id"), USAGE + MEANS + HISTOGRAMS).append(TAG_VALUE)

KIND = Kind(
    "day_rollup",
    SCHEMA,
    START,
    is_derived=True,
    rows_per_group=16_384,
    sort_columns=("user", "tenant"),
    dictionary_columns=(START, *_FEW, TAG_VALUE.name),
)
