"""What retention keeps of a UTC day's split of GPU time. The calls that it came from are gone, so it is final."""

import pyarrow as pa

from fleetmeter_core.dimensions import DIMENSIONS
from fleetmeter_warehouse.kinds import gpu_split
from fleetmeter_warehouse.schema import Kind, column

SCHEMA = gpu_split.SCHEMA.append(column("summed_calls", pa.int64(), "How many calls `tokens` are of"))

KIND = Kind("summed_split", SCHEMA, "ran_until", is_derived=True, dictionary_columns=(*DIMENSIONS, "head"))
