"""A hash of the identity of each call that retention has summed up. Such a file has the name of the file of sums."""

import pyarrow as pa

from fleetmeter_warehouse.schema import Kind

# The hashes are in order, and each is stored as its distance from the last, which takes a third less room.
KIND = Kind("dropped_call", pa.schema([("hash_step", pa.int64())]), is_summary=True, dictionary_columns=())
