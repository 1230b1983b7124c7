"""Files as people save them, read as far as the events that they become."""

import gzip
import hashlib
import json
from datetime import datetime
from importlib.resources import files as package_files
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_producers.imports import usage
from fleetmeter_producers.imports.cells import Ambiguous, Conventions
from fleetmeter_producers.imports.columns import convert
from fleetmeter_producers.imports.fields import Layout
from fleetmeter_producers.imports.source import Source
from tests.support.books import utc

UTC_FILE = Conventions(ZoneInfo("UTC"))
CONSTANTS = {"provider": "local", "model": "smol", "node": "gpu-1"}
CLEAN = """\
ended_at,tenant,input_tokens,queued_ms
2026-12-01T10:00:00Z,Zoé,159217,1.125
2026-12-25T12:30:00Z,acme,30,1234.5
"""


def read(folder, contents, name="usage.csv", conventions=UTC_FILE, mapped=None, **source):
    """Each event with its line in the file, and the faults."""
    if contents is not None:
        (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    log = usage.UsageLog(Source(folder / name, **source), Layout(conventions, mapped or {}, CONSTANTS))
    events, faults = [], []
    for shipment in log.shipments("i", 2**20, lambda share: None):
        lines = (line for record in shipment.records for line in record.lines.splitlines())
        events += zip(shipment.lines.tolist(), map(json.loads, lines), strict=True)
        faults += ((fault.line, fault.reason) for fault in shipment.faults)
    return events, sorted(faults)


def events_in(folder, contents, **options):
    events, faults = read(folder, contents, **options)
    assert faults == []
    return [event for _, event in events]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return events_in(tmp_path_factory.mktemp("clean"), CLEAN)


def test_a_row_becomes_a_call_and_its_timing_with_an_id_that_can_never_change(clean):
    contents = (
        "ended_at=1796119200000000\x1finput_tokens=159217\x1fmodel=smol\x1fnode=gpu-1\x1fprovider=local\x1ftenant=Zoé"
    )
    call_id = f"{hashlib.md5(contents.encode()).hexdigest()}-1"
    assert clean[:2] == [
        {"type": "call", "import_id": "i", "id": call_id, **CONSTANTS, "tenant": "Zoé"}
        | {"ended_at": "2026-12-01T10:00:00.000000Z", "input_tokens": 159217},
        {"type": "timing", "id": call_id, "queued_ms": 1.125},
    ]


SAVED = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";")
    .replace(".", ",")
    .replace("159217", "159.217")
    .replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("159217", '"159,217"').replace("1234.5", '"1,234.5"'),
    "exponents and points": CLEAN.replace("159217", "1.59217E+05").replace(",30,", ",30.0,"),
    "title and notes": "sep=,\nUsage, December\n\n" + CLEAN,
    "empty rows": CLEAN.replace("125\n", "125\n\n   \n,,,\n") + ",,\n\n",
    "header in words": CLEAN.replace("ended_at,tenant,input_tokens", "Ended At , TENANT,promptTokens"),
    "spaces and quotes": CLEAN.replace(",acme,", ', "acme" , '),
    "a separator after each row": CLEAN.replace("5\n", "5,\n"),
    "a line break in a name": CLEAN.replace("input_tokens", '"input\ntokens"'),
    "another column": CLEAN.replace("ms\n", "ms,prompt\n").replace("5\n", '5,"a,\n""b"""\n'),
    "accents as macOS stores them": CLEAN.replace("é", "e\u0301"),
    "offsets": CLEAN.replace("T10:00:00Z", " 15:30:00+05:30").replace("T12:30:00Z", "T07:30-0500"),
    "day first": CLEAN.replace("2026-12-01T", "01/12/2026 ").replace("2026-12-25T", "25/12/2026 "),
    "month first": CLEAN.replace("2026-12-01T", "12/1/2026 ").replace("2026-12-25T", "12/25/2026 "),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_same_rows_saved_another_way_are_the_same_events(tmp_path, clean, way):
    assert events_in(tmp_path, SAVED[way]) == clean


def test_so_are_they_in_other_formats(tmp_path, clean):
    rows = [
        (datetime.fromisoformat("2026-12-01T10:00"), "Zoé", 159217, 1.125),
        (datetime.fromisoformat("2026-12-25T12:30"), "acme", 30, 1234.5),
    ]
    nested = [
        {"timestamp": time.isoformat(), "tenant": tenant, "usage": {"prompt_tokens": tokens}, "queued_ms": queued}
        for time, tenant, tokens, queued in rows
    ]
    pq.write_table(pa.Table.from_pylist([row | {"timestamp": utc(row["timestamp"])} for row in nested]), tmp_path / "a")
    with xlsxwriter.Workbook(tmp_path / "b", {"default_date_format": "dd/mm/yy hh:mm"}) as workbook:
        workbook.add_worksheet("Notes").write_row(0, 0, ["Read", "me", "first", "if", "you", "like"])
        sheet = workbook.add_worksheet()
        for number, row in enumerate([CLEAN.split()[0].split(","), *rows], 3):
            sheet.write_row(number, 1, row)
    assert events_in(tmp_path, None, name="a") == clean
    assert events_in(tmp_path, None, name="b") == clean
    assert events_in(tmp_path, "\n".join(map(json.dumps, nested))) == clean
    assert events_in(tmp_path, gzip.compress(CLEAN.encode()), name="usage.csv.gz") == clean
    assert events_in(tmp_path, CLEAN.encode("utf-16"), encoding="utf-16") == clean


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "the file is empty"),
        (CLEAN.encode("cp1252"), "--encoding"),
        ((CLEAN + "2026-12-01,a,1,1\n" * 2000).replace("é", "e").encode() + b"2026-12-01,\xe9,1,1\n", "--encoding"),
        ("ended_at,tenant\n01/02/2026 10:00,a\n", "line 2: ended_at: '01/02/2026 10:00' may have the day or the month"),
        (
            "ended_at;tenant;queued_ms\n2026-12-01;a;1.250\n",
            "line 2: queued_ms: '1.250' may have thousands or decimals",
        ),
        ("when,tenant\n2026-12-01,a\n", "no column for ended_at. Add --map ended_at=COLUMN"),
        ("ended_at,tenant,Tenant ,tenant\n2026-12-01,a,b,c\n", "could each be tenant"),
        ("ended_at,tenant\n46357.5,a\n", "no row can be read.*days since 1899-12-30"),
        ('ended_at,tenant,note\n2026-12-01,a,"oh\n2026-12-01,b,\n', "line 2 opens a quote that is never closed"),
        ('ended_at,tenant,note\n2026-12-01,a,\n2026-12-01,"b,\n2026-12-01,c,', "line 3 opens a quote"),
        ('{\n"data": []}', "not JSON Lines"),
        ('[{"tenant": "a"}', "not a whole JSON array"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04 and no more", "workbook cannot be read"),
        ("a" * 5_000_000, "line 1 is longer than 4 MiB"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_cause(tmp_path, contents, cause):
    with pytest.raises(FleetmeterError, match=cause):
        read(tmp_path, contents)


def test_a_file_that_is_mostly_faults_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "FAULTS_MAX", 2)
    with pytest.raises(FleetmeterError, match="over 2 rows cannot be read"):
        read(tmp_path, CLEAN + "soon,a,1,1\n" * 3)


def test_lines_are_those_that_an_editor_shows(tmp_path):
    # Enough of them to span several of the reader's blocks.
    rows = f'2026-12-01,a,1,"two\nlines"\n\n2026-12-01,a\n2026-12-01,a,many,{"x" * 5_000}\n2026-12-01,,1,\n'
    events, faults = read(tmp_path, "Title\nended_at,tenant,input_tokens,note\n" + rows * 1_000 + "2026-12-01,a")
    assert [line for line, _ in events] == list(range(3, 6_003, 6))
    reasons = ("the header has 4 columns, and this row 2", "input_tokens: 'many' is not a number", "tenant is empty")
    expected = [(start + offset, reason) for start in range(6, 6_003, 6) for offset, reason in enumerate(reasons)]
    assert faults == [*expected, (6_003, reasons[0])]


def test_a_duration_gives_the_missing_end(tmp_path):
    [back] = events_in(tmp_path, "ended_at,tenant,took\n2026-12-01 10:00:02.5,a,2500\n", mapped={"duration_ms": "took"})
    [forth] = events_in(tmp_path, "sent_at,tenant,seconds\n2026-12-01 10:00,a,2.5\n")
    assert back == forth
    assert (back["sent_at"], back["ended_at"]) == ("2026-12-01T10:00:00.000000Z", "2026-12-01T10:00:02.500000Z")


def test_a_workbook_error_is_no_empty_cell(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "usage.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for number, row in enumerate([("ended_at", "tenant", "input_tokens"), ("2026-12-01", "", 1), ["2026-12-01"]]):
            sheet.write_row(number, 0, row)
        sheet.merge_range("B2:B3", "acme")
        sheet.write_formula("C3", "=1/0", value="#DIV/0!")
    events, faults = read(tmp_path, None, name="usage.xlsx")
    assert [(line, event["tenant"]) for line, event in events] == [(2, "acme")]
    assert faults == [(3, "input_tokens: '#DIV/0!' is not a number")]


@pytest.mark.parametrize(
    ("cell", "time_format", "expected"),
    [
        ("2026-12-01 11:00:00.1234569", None, "2026-12-01T10:00:00.123456"),
        ("2026-12-01 10:00:00 UTC", None, "2026-12-01T10:00"),
        ("2026-07-01T12:00", None, "2026-07-01T10:00"),
        ("2026-10-25 02:30", None, "2026-10-25T00:30"),
        ("2026-03-29 02:30", None, "2026-03-29T01:30"),
        ("2026. 12. 01. 11:00", None, "2026-12-01T10:00"),
        ("1.12.2026 11:00", None, "2026-12-01T10:00"),
        ("Dec 1, 2026 1:00 PM", None, "2026-12-01T12:00"),
        ("1-December-2026 12:30 am", None, "2026-11-30T23:30"),
        ("1796119200.5", None, "2026-12-01T10:00:00.5"),
        ("1796119200500", None, "2026-12-01T10:00:00.5"),
        ("1796119200500000999", None, "2026-12-01T10:00:00.5"),
        ("01/12/26 11:00", "%d/%m/%y %H:%M", "2026-12-01T10:00"),
        ("46357.4583333333", "days since 1899-12-30", "2026-12-01T10:00"),
        ("1500", "ms since 2026-12-01T11:00", "2026-12-01T10:00:01.5"),
    ],
)
def test_times_alone_and_beside_a_bad_one(cell, time_format, expected):
    budapest = Conventions(ZoneInfo("Europe/Budapest"), time_format)
    assert convert(pa.array([cell]), "time", budapest)[0].to_pylist() == [utc(expected)]
    values, errors = convert(pa.array([cell, "soon"]), "time", budapest)
    assert (values.to_pylist(), list(errors)) == ([utc(expected), None], [1])


def test_a_tidy_column_of_times_goes_by_the_zone_that_it_is_given():
    # It has no name under which Arrow could look up other rules.
    with (package_files("tzdata") / "zoneinfo/Europe/Budapest").open("rb") as file:
        budapest = Conventions(ZoneInfo.from_file(file))
    values, _ = convert(pa.array(["2026-07-01 12:00:30", None, "2026-12-01 11:00"]), "time", budapest)
    assert values.to_pylist() == [utc("2026-07-01T10:00:30"), None, utc("2026-12-01T10:00")]


@pytest.mark.parametrize("cell", ["1.5", "0x10", "1_000", "1e99", "inf", "1,23,4", "12 tokens"])
def test_what_is_no_count(cell):
    values, errors = convert(pa.array([cell]), "whole", UTC_FILE)
    assert values.to_pylist() == [None]
    assert isinstance(errors[0], ValueError)


def test_a_point_in_a_count_is_not_guessed():
    assert UTC_FILE.whole("1,000") == 1000
    with pytest.raises(Ambiguous):
        UTC_FILE.whole("1.000")
