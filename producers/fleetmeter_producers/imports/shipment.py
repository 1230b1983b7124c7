from collections.abc import Sequence
from typing import NamedTuple

from fleetmeter_core.records import Record
from fleetmeter_producers.imports.source import Fault, Lines

# About this large, a record fits in one of Kafka's batches.
RECORD_BYTES = 200_000


class Shipment(NamedTuple):
    """As much of a file as one commit takes."""

    records: Sequence[Record]
    # For each line of the records, the line of the file that it came from.
    lines: Lines
    faults: Sequence[Fault]
    share_done: float
