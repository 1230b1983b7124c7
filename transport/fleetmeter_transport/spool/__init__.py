"""The spool: where events wait on a node's disk until they are safe in Kafka or in the ledger.

Each writing process holds one lane, a folder of numbered NDJSON segments, so writers never share a file.
"""

from fleetmeter_transport.spool.reader import Lane, lanes, spool_bytes
from fleetmeter_transport.spool.writer import SpoolFull, SpoolWriter

__all__ = ["Lane", "SpoolFull", "SpoolWriter", "lanes", "spool_bytes"]
