"""The spool: where events wait on a node's disk until they are safe in Kafka or in the ledger.

Each writing process holds one partition, a folder of numbered NDJSON segments, so writers never share a file.
"""

from fleetmeter_transport.spool.reader import SpoolPartition, spool_bytes, spool_partitions
from fleetmeter_transport.spool.writer import SpoolFull, SpoolWriter

__all__ = ["SpoolFull", "SpoolPartition", "SpoolWriter", "spool_bytes", "spool_partitions"]
