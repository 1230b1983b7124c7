"""A hash of the identity of each call that retention has summed up. Such a file has the name of the file of sums."""

import pyarrow as pa

from fleetmeter_warehouse.schema import Kind

KIND = Kind("dropped_call", pa.schema([("identity_hash", pa.int64())]), is_summary=True, dictionary_columns=())
