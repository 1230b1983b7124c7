from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter_core.events.traffic import CALL
from fleetmeter_streams import decode as decoding
from fleetmeter_streams.check import check
from tests.support.books import call, ndjson, price, timing


def checked(*records):
    batch = decoding.decode(records)
    check(batch, datetime(2026, 12, 2, tzinfo=UTC))
    return batch


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"type":"call","id":', "truncated"),
        (b"[1, 2]", "Expected `object`, got `array`"),
        (b'{"type":"call","id":"\xff"}', "UTF-8"),
        pytest.param(b'{"type":"call","x":' + b"[" * 200_000, "nested too deeply", id="deep"),
        (ndjson(call()).strip() * 2, "trailing characters"),
        ({"type": "cal"}, "type: Invalid value 'cal'"),
        ({"type": "call", "id": "1"}, "missing required field `node`"),
        (call(tenant=""), "tenant: Expected `str` of length >= 1"),
        (call(tenant=7), "tenant: Expected `str`, got `int`"),
        (call(input_tokens=-1), "input_tokens: Expected `int` >= 0"),
        (call(input_tokens=1.5), "input_tokens: Expected `int | null`, got `float`"),
        (call(output_tokens=10**13), "output_tokens: Expected `int` <="),
        (call(outcome="fine"), "outcome: Invalid enum value"),
        (call(ended_at="2026-12-01T10:00:00"), "ended_at: Expected `datetime` with a timezone"),
        (call(ended_at="3000-01-01T00:00:00Z"), "in the future"),
        (call(ended_at="9999-12-31T23:59:59-23:00"), "in the future"),
        (call(ended_at="0001-01-01T00:00:00+23:00"), "before 2015"),
        (call(sent_at="2026-12-01T10:00:01Z"), "sent_at is after ended_at"),
        (call(sent_at="1970-01-01T00:00:00Z"), "over 31 days before"),
        (call(input_tokens=5, cached_tokens=3, cache_write_tokens=3), "more than input_tokens"),
        (call(output_tokens=5, reasoning_tokens=6), "more than output_tokens"),
        ({"type": "timing", "id": "nobody"}, "no usable call in its record"),
        (price(per_second="-1"), "per_second must be 0 or more"),
        (price(per_second="NaN"), "per_second must be 0 or more"),
        (price(per_second="1e-13"), "at most 12 decimal places"),
        (price(set_at="3000-01-01T00:00:00Z"), "set_at is in the future"),
    ],
)
def test_an_unusable_line_is_set_aside_and_its_neighbours_go_on(line, reason):
    batch = checked(ndjson(call(id="a")), ndjson(call(id="b"), line, call(id="c")))
    assert batch.events[CALL]["id"].to_pylist() == ["a", "b", "c"]
    [unusable] = batch.unusable
    assert reason in unusable.reason
    assert batch.place(unusable.line) == (1, 2)
    assert not batch.controls


def test_a_reject_keeps_known_fields_and_nothing_else(books):
    books.store(call(id="x", input_tokens=-1, prompt="a secret", job={"prompt": "a secret"}), b"a secret")
    [(_, origin, fields), (_, _, no_fields)] = books.rejects()
    assert (origin, fields["id"], fields["input_tokens"], no_fields) == ("test, line 1", "x", -1, None)
    assert "secret" not in str(books.rejects())


def test_line_endings_blank_lines_a_bom_and_unknown_fields_change_nothing():
    event = call(input_tokens=3)
    clean = checked(ndjson(event, timing(event, queued_ms=1)))
    untidy = ndjson({**event, "new": [1]}, b" ", timing(event, queued_ms=1)).replace(b"\n", b"\r\n").rstrip()
    batch = checked(b"\xef\xbb\xbf" + untidy)
    assert (batch.events[CALL], batch.unusable) == (clean.events[CALL], [])


def test_a_timing_joins_its_call_anywhere_in_the_record_but_never_in_another():
    a, b, c = call(id="a"), call(id="b"), call(id="c")
    batch = checked(ndjson(timing(b, queued_ms=2), a, b, c, timing(a, queued_ms=1)), ndjson(timing(c, queued_ms=3)))
    assert batch.events[CALL]["queued_ms"].to_pylist() == [1, 2, None]
    assert [batch.place(unusable.line) for unusable in batch.unusable] == [(1, 1)]


def test_two_nodes_that_use_one_id_keep_their_own_timings():
    one, other = call(id="1", node="a"), call(id="1", node="b")
    batch = checked(ndjson(one, timing(one, queued_ms=1), other, timing(other, queued_ms=2)))
    assert batch.events[CALL]["queued_ms"].to_pylist() == [1, 2]


def test_a_record_of_rubbish_is_counted_past_the_limit(monkeypatch):
    monkeypatch.setattr(decoding, "REJECTS_PER_RECORD_MAX", 3)
    batch = checked(b"x\n" * 10 + ndjson(call()))
    assert (len(batch.events[CALL]), len(batch.unusable)) == (1, 4)
    assert batch.unusable[-1].reason.startswith("7 more lines")


SOUND_RECORD = ndjson(call(id="a", input_tokens=12, sent_at="2026-12-01T09:00:00Z"), price(per_second=1), call(id="b"))


@settings(max_examples=150)
@given(st.data())
def test_every_line_of_a_damaged_record_is_accounted_for(data):
    record = bytearray(SOUND_RECORD)
    for _ in range(data.draw(st.integers(1, 3))):
        record[data.draw(st.integers(0, len(record) - 1))] = data.draw(st.integers(0, 255))
    batch = checked(bytes(record))
    lines = [line for line in record.split(b"\n") if line.strip()]
    assert len(batch.events[CALL]) + len(batch.controls) + len(batch.unusable) == len(lines)


@pytest.mark.parametrize("tenant", ["acme", "données 🙂", "a\0b", "\0"])
def test_any_name_and_any_null_reach_their_columns(tenant, monkeypatch):
    monkeypatch.setattr(decoding, "_BYTES_PER_PASS", 500)
    fields = ("tenant", "job", "streamed", "cached_tokens")
    rows = [(tenant, "j", True, 0), ("b", None, None, None), ("c", None, None, None), (tenant, tenant, False, 7)] * 3
    calls = [call(**dict(zip(fields, row, strict=True))) for row in rows]
    speeds = [None, 0.0, None, 41.7] * 3
    batch = checked(*(ndjson(each, timing(each, decode_tps=tps)) for each, tps in zip(calls, speeds, strict=True)))
    assert list(zip(*(batch.events[CALL][name].to_pylist() for name in fields), strict=True)) == rows
    assert batch.events[CALL]["decode_tps"].to_pylist() == speeds
    assert batch.events[CALL]["line"].to_pylist() == list(range(0, 24, 2))


@pytest.mark.parametrize(
    "late",
    [call(retry_of="x", tags={"a": "b"}), call(job=7), call(new=1), call(input_tokens=-1), call(retry_of=""), b""],
    ids=["rare fields", "a bad label", "an unknown field", "a bad count", "a bad rare field", "a blank line"],
)
def test_a_line_means_the_same_after_calls_that_lack_its_fields(late, monkeypatch):
    usual = [call(input_tokens=number) for number in range(4)]
    records = [ndjson(each, timing(each, queued_ms=1), price(id="p")) for each in usual]
    records.insert(2, ndjson(call(), late))
    at_once = checked(*records)
    monkeypatch.setattr(decoding, "_BYTES_PER_PASS", 1)
    assert checked(*records) == at_once


def test_a_timing_does_not_join_the_call_that_ends_the_record_before():
    first = call()
    batch = checked(ndjson(first), ndjson(timing(first, queued_ms=3)))
    assert batch.events[CALL]["queued_ms"].to_pylist() == [None]
    assert [item.line for item in batch.unusable] == [1]
