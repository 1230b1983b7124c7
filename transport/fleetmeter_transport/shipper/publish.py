"""Records into Kafka, one message each, in compressed batches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from aiokafka.partitioner import DefaultPartitioner

from fleetmeter_core.events.fields import NAME_LENGTH_MAX
from fleetmeter_core.records import Record
from fleetmeter_core.spool_counts import SpoolCount, joined
from fleetmeter_transport.kafka import BatchTooLarge, KafkaUnavailable, Topic
from fleetmeter_transport.shipper.oversized import smaller_records

# Before compression. It is well under a broker's default limit of 1 MB.
BATCH_BYTES_MAX = 256 * 2**10
# A topic that refuses this little is set up wrongly, and no record should be given up for that.
_MESSAGE_LIMIT_BYTES_MIN = 64 * 2**10


class CountedRecord(NamedTuple):
    key: str
    lines: bytes
    counts: list[SpoolCount]


async def publish(topic: Topic, records: Iterable[Record]) -> None:
    """For records that come from no spool."""
    await publish_counted(topic, (CountedRecord(key, lines, []) for key, lines in records))


async def publish_counted(topic: Topic, records: Iterable[CountedRecord]) -> None:
    """Return once Kafka holds all the records, those of each key in their order."""
    by_key = defaultdict(list)
    for record in records:
        # Only an event that will be rejected has a longer key, and no splitting of its record would make that fit.
        fitting = record if len(record.key) <= NAME_LENGTH_MAX else record._replace(key=record.key[:NAME_LENGTH_MAX])
        by_key[fitting.key].append(fitting)
    partitions = list(range(await topic.partition_count()))
    by_partition: dict[int, list[CountedRecord]] = defaultdict(list)
    for key, keyed in by_key.items():
        by_partition[DefaultPartitioner()(key.encode(), partitions, partitions)] += keyed
    for partition, queued in by_partition.items():
        for batch in _batches(queued):
            await _append(topic, partition, batch)


async def _append(topic: Topic, partition: int, batch: Sequence[CountedRecord]) -> None:
    try:
        counts = joined(count for record in batch for count in record.counts)
        return await topic.append(partition, [Record(key, lines) for key, lines, _ in batch], counts)
    except BatchTooLarge:
        pass
    if len(batch) > 1:
        parts = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
    elif len(batch[0].lines) > _MESSAGE_LIMIT_BYTES_MIN:
        parts = [[CountedRecord(batch[0].key, lines, [])] for lines in smaller_records(batch[0].lines)]
        parts[-1][0].counts.extend(batch[0].counts)
    else:
        raise KafkaUnavailable(f"Topic {topic.name} refuses small messages; raise its max.message.bytes to 1 MB.")
    for part in parts:
        await _append(topic, partition, part)
    return None


def _batches(records: Iterable[CountedRecord]) -> Iterator[list[CountedRecord]]:
    batch: list[CountedRecord] = []
    size = 0
    for record in records:
        size += len(record.lines)
        if batch and size > BATCH_BYTES_MAX:
            yield batch
            batch, size = [], len(record.lines)
        batch.append(record)
    yield batch
