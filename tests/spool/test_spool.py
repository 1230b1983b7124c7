import errno
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_transport.spool import SpoolFull, SpoolWriter, spool_bytes, spool_partitions, writer


def read_all(partition, position=0, bytes_max=2**20):
    records = []
    while read := partition.read(position, bytes_max):
        assert read.gap is None
        records += zip(read.keys, read.records, strict=True)
        position = read.end
    return records, position


def segments(spool):
    return sorted(spool.glob("*/*.ndjson"))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.text(max_size=5), st.binary(max_size=80)), max_size=20), st.integers(1, 300))
def test_records_come_back_whole_and_in_order(tmp_path_factory, written, bytes_max):
    spool = tmp_path_factory.mktemp("spool")
    written = [(key, lines + b"\n") for key, lines in written]
    with pytest.MonkeyPatch.context() as patch, SpoolWriter(spool) as spooler:
        patch.setattr(writer, "SEGMENT_BYTES_MAX", 200)
        for key, lines in written:
            spooler.append(key, lines)
    assert read_all(spool_partitions(spool)[0], bytes_max=bytes_max)[0] == written


def test_a_segment_is_plain_ndjson(tmp_path):
    with SpoolWriter(tmp_path) as spooler:
        spooler.append("gpu-1", b'{"type":"price"}')
    lines = segments(tmp_path)[0].read_text().splitlines()
    assert [json.loads(line) for line in lines] == [{"type": "record", "key": "gpu-1", "size": 17}, {"type": "price"}]


def test_writers_at_once_get_a_partition_each_and_later_ones_reuse_them(tmp_path):
    with SpoolWriter(tmp_path) as first, SpoolWriter(tmp_path) as second:
        assert first.partition != second.partition
    SpoolWriter(tmp_path).close()
    assert len(spool_partitions(tmp_path)) == 2


def test_a_torn_record_waits_for_its_end_and_is_one_unreadable_line_once_its_writer_is_gone(tmp_path):
    with SpoolWriter(tmp_path) as spooler:
        spooler.append("a", b'{"n":1}\n')
        spooler.append("a", b'{"n":2}\n{"n":3}\n')
    os.truncate(segments(tmp_path)[0], segments(tmp_path)[0].stat().st_size - 8)
    [partition] = spool_partitions(tmp_path)
    records, position = read_all(partition)
    assert records == [("a", b'{"n":1}\n')]

    with SpoolWriter(tmp_path) as spooler:
        spooler.append("a", b'{"n":4}\n')
    [(_, torn), after], _ = read_all(partition, position)
    assert torn == b'{"type":"record","key":"a","size":16} {"n":2} '
    assert after == ("a", b'{"n":4}\n')


def test_rubble_between_records_costs_neither_of_them(tmp_path):
    with SpoolWriter(tmp_path) as spooler:
        spooler.append("a", b"1\n")
    segment = segments(tmp_path)[0]
    segment.write_bytes(segment.read_bytes() + b"\0" * 9 + segment.read_bytes())
    assert [record for _, record in read_all(spool_partitions(tmp_path)[0])[0]] == [b"1\n", b"\0" * 9, b"1\n"]


def test_a_power_cut_that_shortens_a_segment_below_the_position_skips_nothing_later(tmp_path):
    with SpoolWriter(tmp_path) as spooler:
        spooler.append("a", b"first\n")
    [partition] = spool_partitions(tmp_path)
    _, position = read_all(partition)
    os.truncate(segments(tmp_path)[0], 0)
    with SpoolWriter(tmp_path) as spooler:
        spooler.append("a", b"next\n")
    assert read_all(partition, position)[0] == [("a", b"next\n")]


def test_only_segments_that_are_safe_elsewhere_are_deleted(tmp_path):
    for number in range(3):
        with SpoolWriter(tmp_path) as spooler:
            spooler.append("a", b"%d\n" % number)
    [partition] = spool_partitions(tmp_path)
    second = partition.read(partition.read(0, 1).end, 1)
    partition.mark_shipped(second.end)
    assert len(segments(tmp_path)) == 2
    assert read_all(partition)[0] == [("a", b"2\n")]
    assert spool_bytes(tmp_path) == segments(tmp_path)[1].stat().st_size


def test_a_segment_deleted_by_hand_is_a_gap(tmp_path):
    for _ in range(2):
        with SpoolWriter(tmp_path) as spooler:
            spooler.append("a", b"1\n")
    segments(tmp_path)[0].unlink()
    assert "segments 0 to 0" in spool_partitions(tmp_path)[0].read(0, 100).gap


def test_a_write_that_fills_the_disk_leaves_no_half_record(tmp_path, monkeypatch):
    real_write = os.pwrite
    room = [10]

    def write_until_full(fd, data, offset):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_write(fd, data[: room.pop()], offset)

    with SpoolWriter(tmp_path) as spooler:
        with monkeypatch.context() as patch, pytest.raises(SpoolFull, match="No space left"):
            patch.setattr(os, "pwrite", write_until_full)
            spooler.append("a", b"lost\n")
        spooler.append("a", b"kept\n")
    assert read_all(spool_partitions(tmp_path)[0])[0] == [("a", b"kept\n")]


def test_the_notes_of_calls_in_flight_are_on_disk_before_a_record_is_passed_on(tmp_path, monkeypatch):
    journal = tmp_path / "in-flight" / "proxy.ndjson"
    journal.parent.mkdir()
    journal.touch()
    with SpoolWriter(tmp_path / "spool") as spooler:
        spooler.append("a", b"1\n")
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append(os.fstat(fd).st_ino))
    [partition] = spool_partitions(tmp_path / "spool")
    assert partition.peek(0, 1).records == [b"1\n"]
    assert flushed == []
    read_all(partition)
    assert flushed == [journal.stat().st_ino, journal.parent.stat().st_ino]


def test_a_newer_format_is_refused_by_name(tmp_path):
    SpoolWriter(tmp_path).close()
    (spool_partitions(tmp_path)[0].path / "000000001.v2.ndjson").touch()
    with pytest.raises(FleetmeterError, match="newer Fleetmeter"):
        spool_partitions(tmp_path)[0].read(0, 100)
