"""A call's share of its server's time in one slot, which is a quarter hour at most. It follows from the calls."""

import pyarrow as pa

from fleetmeter_core.dimensions import DIMENSIONS
from fleetmeter_core.work import Work
from fleetmeter_warehouse.kinds import call
from fleetmeter_warehouse.schema import TIME, Kind, column

# They are the call's, so that a report by any of them needs no join.
COPIED = ("id", "ended_at", *DIMENSIONS, "tags")
RATES = tuple(f"{kind}_rate" for kind in Work._fields)

SCHEMA = pa.schema(
    [
        *map(call.KIND.schema.field, COPIED),
        column("head", pa.string(), "For a server that spans nodes: the node that has the call, if that is another"),
        column("ran_until", TIME, "The end of the call's time in this slot"),
        column("picoseconds", pa.int64(), "Its share of the time of its server's GPUs"),
        column("prompt_picoseconds", pa.int64(), "The part of that for its prompt. Null where it got an equal share"),
        column("server_gpus", pa.float64(), "The GPUs that its server had to itself. Null if it shared the rest"),
        column("assigned_gpus", pa.float64(), "The GPUs of the node that servers had to themselves, in all"),
        column("tokens", pa.int64(), "Its input and output tokens. Only one row of a call has them"),
        *(column(name, pa.float64(), "The fitted seconds for a unit of this kind of work") for name in RATES),
    ]
)

KIND = Kind(
    "gpu_split",
    SCHEMA,
    "ran_until",
    is_derived=True,
    dictionary_columns=(
        *(*DIMENSIONS, *RATES, "head", "server_gpus", "assigned_gpus"),
        *("tags.key_value.key", "tags.key_value.value"),
    ),
)
