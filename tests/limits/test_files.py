"""The limits of an imported file that are quick to reach. `python -m tests.limits` tries all at their real size."""

import gzip
import json
import sys

import pytest

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_producers.imports import json_lines, sheets, source, usage
from fleetmeter_producers.imports.events import event_shipments
from tests.imports.test_reading import read
from tests.limits import files
from tests.limits.bench import KIB, MIB, nested
from tests.limits.files import FIELDS, HEADER, ROW, json_fields, json_line, text
from tests.support.books import call, ndjson


def outcome(folder, write, name="usage"):
    """The lines that became calls, and the faults."""
    write(folder / name)
    events, faults = read(folder, None, name=name)
    return [line for line, _ in events], faults


@pytest.mark.parametrize(
    ("write", "line"),
    [
        pytest.param(files.wide_csv(16_384), 2, id="the widest CSV"),
        pytest.param(files.noted_csv(4 * MIB - 2), 2, id="the longest line"),
        pytest.param(text(lambda: json_line(json_fields(16_379))), 1, id="the widest JSON"),
        pytest.param(text(lambda: json_line(nested(500))), 1, id="deep JSON"),
        pytest.param(text(lambda: json_line(b'{"%b":%b}' % (b"k" * MIB, json_fields(20_000)))), 1, id="a long name"),
        pytest.param(files.parquet(extra=files.struct(90)), 1, id="deep Parquet"),
    ],
)
def test_a_file_within_the_limits_is_read(tmp_path, write, line):
    assert outcome(tmp_path, write) == ([line], [])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        pytest.param(files.wide_csv(16_385), "over 16,384 columns", id="wide CSV"),
        pytest.param(text(lambda: json_line(json_fields(16_380))), "over 16,384 columns", id="wide JSON"),
        pytest.param(text(lambda: json_line(nested(MIB))), "nested too deeply", id="deep JSON"),
        pytest.param(files.parquet(extra=files.struct(200)), "nested too deeply", id="deep Parquet"),
        pytest.param(files.parquet(10**5, job=files.same_text(65 * KIB, 10**5)), "over 16 MiB", id="6 GB of Parquet"),
        pytest.param(files.workbook(stray_cell="XFD1048576"), "Cell limit", id="a cell in the far corner"),
        pytest.param(text(lambda: HEADER + b",c" * 995 + b"\n" * 200_000), "nearly empty lines", id="wide and empty"),
    ],
)
def test_a_file_past_a_limit_is_refused_with_the_cause(tmp_path, write, cause):
    with pytest.raises(FleetmeterError, match=cause):
        outcome(tmp_path, write)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        pytest.param(json_line(nested(MIB)), "the JSON is nested too deeply", id="deep"),
        pytest.param(b"[1]\n", "the line is not a JSON object", id="no object"),
        pytest.param(
            json.dumps(FIELDS | {"tenant": "t" * 513}).encode() + b"\n",
            "tenant is longer than 512 characters",
            id="long",
        ),
    ],
)
def test_a_row_past_a_limit_is_set_aside_and_its_neighbours_are_read(tmp_path, line, reason):
    assert outcome(tmp_path, text(lambda: json_line(b"0") + line + json_line(b"0"))) == ([1, 3], [(2, reason)])


def test_gzip_may_unpack_to_250_times_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "GZIP_BYTES_FREE", 1000)
    rows = b"".join(b"%b,%d\n" % (ROW, number) for number in range(1000))
    lines, _ = outcome(tmp_path, text(lambda: gzip.compress(HEADER + b",input_tokens\n" + rows)), "usage.gz")
    assert len(lines) == 1000
    with pytest.raises(FleetmeterError, match="unpacks to over 250 times"):
        outcome(tmp_path, files.gzipped(HEADER, b"\n", 1), "usage.gz")


def test_gzip_that_is_cut_short_is_refused_before_any_of_it_is_used(tmp_path):
    with pytest.raises(FleetmeterError, match="not a whole gzip file"):
        outcome(tmp_path, text(lambda: gzip.compress(json_line(b"0") * 100)[:-20]), "usage.gz")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit")
def test_a_workbook_is_read_under_a_limit_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MEMORY_BYTES_MAX", 128 * MIB)
    assert outcome(tmp_path, files.workbook(stray_cell="Z1000")) == ([2], [])
    with pytest.raises(FleetmeterError, match=r"needs over 0\.125 GiB of memory"):
        outcome(tmp_path, files.workbook(stray_cell="Z1048576"))


@pytest.mark.parametrize("start", [HEADER + b"\n", json_line(b"0")], ids=["CSV", "JSON"])
def test_reading_stops_soon_after_too_many_faults(tmp_path, monkeypatch, start):
    for module in (usage, json_lines):
        monkeypatch.setattr(module, "FAULTS_MAX", 10)
    # Reading as far as the last line would give another error.
    junk = (b"x" * 50 + b"\n") * 300_000 + b"x" * 9 * MIB
    with pytest.raises(FleetmeterError, match="be read"):
        outcome(tmp_path, text(lambda: start + junk))


def test_short_lines_among_events_do_not_pile_up_in_one_commit(tmp_path):
    (tmp_path / "events").write_bytes(ndjson(call()) + b"x\n" * 700_000)
    sizes = [len(shipment.lines) for shipment in event_shipments(source.Source(tmp_path / "events"), "i", 64 * MIB)]
    assert (len(sizes), sum(sizes)) == (2, 700_001)
