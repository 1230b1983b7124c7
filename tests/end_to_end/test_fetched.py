"""Batches that a test cannot make a real broker send on demand."""

import pytest
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from fleetmeter_streams.kafka.fetched import Pending
from fleetmeter_transport.kafka import KafkaUnavailable


def encoded(base_offset, *offsets):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, 0, 2**20)
    for offset in offsets:
        builder.append(offset - base_offset, 1, None, b"%d" % offset, [])
    return base_offset.to_bytes(8) + builder.build()[8:]


@pytest.mark.parametrize(
    ("batches", "taken", "missing_count"),
    [
        pytest.param([(5, 5, 6), (7, 7)], [5, 6, 7], 0, id="in turn"),
        pytest.param([(3, 3, 4, 5, 6)], [5, 6], 0, id="from the middle of a batch"),
        pytest.param([(5, 5, 6), (5, 5, 6), (7, 7)], [5, 6, 7], 0, id="a batch twice"),
        pytest.param([(5, 5), (9, 9)], [5, 9], 3, id="compaction took whole batches"),
        pytest.param([(5, 6, 9)], [6, 9], 3, id="compaction thinned a batch"),
    ],
)
def test_each_offset_from_the_position_on_is_taken_once_or_counted_as_missing(batches, taken, missing_count):
    pending = Pending(5, 5)
    for batch in batches:
        pending.take(DefaultRecordBatch(encoded(*batch)))
    assert [int(record) for record in pending.records] == taken
    assert (pending.end, pending.missing_count) == (taken[-1] + 1, missing_count)


def test_a_damaged_batch_is_refused():
    with pytest.raises(KafkaUnavailable, match="damaged"):
        Pending(5, 5).take(DefaultRecordBatch(encoded(5, 5)[:-2] + b"7\x00"))
