"""Whether a partition still goes on from where the ledger left it."""

from dataclasses import dataclass

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.kafka import KafkaUnavailable, OutOfRange, Topic
from fleetmeter_streams.kafka.fetched import NO_MARK, mark_of


class RecordsLost(FleetmeterError):
    def __init__(self, log: str, reason: str) -> None:
        super().__init__(
            f"Events may be missing from {log}: {reason}. "
            "To note that in `rejects` and go on, run `fleetmeter worker --accept-loss` once."
        )


@dataclass(frozen=True)
class Place:
    """Where the ledger left a partition: the next offset to read, and the mark of the record before it."""

    position: int
    mark: int


async def find_loss(topic: Topic, partition: int, place: Place, span: range) -> str | None:
    """`span` is what the partition holds, asked for after `place` was read."""
    if place.position < span.start:
        return f"Kafka dropped offsets {place.position} to {span.start - 1} before they were read"
    if await was_replaced(topic, partition, place):
        return f"the topic was recreated or cut short after it had been read up to offset {place.position}"
    return None


async def was_replaced(topic: Topic, partition: int, place: Place) -> bool:
    """Kafka's client knows no topic ids, so this reads the last record that the ledger took once more."""
    if place.position == 0:
        return False
    if partition >= await topic.partition_count():
        return True
    offset = place.position - 1
    try:
        batch = await topic.batch_at(partition, offset)
        if batch is None:
            # Either the log ends at `offset`, or a new leader does not know yet how much of it is safe to show.
            await topic.batch_at(partition, place.position)
            raise KafkaUnavailable(f"Partition {partition} of {topic.name} is changing its leader.")
    except OutOfRange:
        # A record that retention has deleted proves nothing.
        return (await topic.spans())[partition].start <= offset
    return place.mark != NO_MARK and any(record.offset == offset and mark_of(record) != place.mark for record in batch)
