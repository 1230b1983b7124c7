from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetmeter.cli import main
from fleetmeter_core.events.traffic import Call, Throttle
from fleetmeter_core.records import Chunk
from fleetmeter_core.settings.admission import AimdSettings
from fleetmeter_producers.proxy.admission.credential import Credential
from fleetmeter_streams.caps import fold_caps
from fleetmeter_streams.rebuild import rebuild
from fleetmeter_warehouse.kinds import all_kinds
from tests.admission.aimd_simulation import Bucket, CallsAtOnce, SlidingMinute, simulate
from tests.support.books import Books, ndjson, utc

START = utc("2026-12-01T23:59:00")
WHO = {"node": "gpu-1", "provider": "openai", "credential": "openai"}


def failure(status, ended_s, sent_s=None, **fields):
    sent_at = START + timedelta(seconds=ended_s - 0.1 if sent_s is None else sent_s)
    ended_at = START + timedelta(seconds=ended_s)
    return Throttle(id=f"t{ended_s}", status=status, sent_at=sent_at, ended_at=ended_at, **WHO | fields)


def clean(first_s, count=1, **fields):
    ends = [START + timedelta(seconds=first_s + number / 100) for number in range(count)]
    return [Call(id=f"c{end}", model="gpt", tenant="acme", ended_at=end, **WHO | fields) for end in ends]


def proxy_caps(events, rule=AimdSettings()):  # noqa: B008
    credential = Credential(rule, on_room=lambda: None)
    caps = [rule.start]
    for event in events:
        if isinstance(event, Throttle):
            credential.observe(clean(0, outcome="error")[0], event)
        else:
            credential.observe(event, None)
        if credential.limit.capacity != caps[-1]:
            caps.append(credential.limit.capacity)
    return caps[1:]


def stored_caps(books):
    return [cap for (cap,) in books.rows("SELECT cap FROM caps ORDER BY changed_at")]


def steady(first_s, last_s):
    """Ten clean calls every four seconds."""
    return [call for second in range(first_s, last_s, 4) for call in clean(second, 10)]


THREE_CUTS = [failure(429, 0), failure(429, 10), failure(500, 20)]


@pytest.mark.parametrize(
    ("events", "caps"),
    [
        pytest.param([*THREE_CUTS, *clean(51, 10)], [11, 5, 4, 5], id="cuts, then one back"),
        pytest.param([*THREE_CUTS, *clean(51, 9)], [11, 5, 4], id="nine clean calls are too few"),
        pytest.param([*THREE_CUTS, *clean(21, 50)], [11, 5, 4], id="no growth within 30 s of a cut"),
        pytest.param([*THREE_CUTS, *clean(21, 50), *clean(50, 10)], [11, 5, 4, 5], id="growth starts a new count"),
        pytest.param([failure(429, 1 + n / 100, sent_s=0) for n in range(16)], [11], id="a burst cuts once"),
        pytest.param([failure(429, 1, sent_s=0), failure(503, 2, sent_s=0)], [11, 10], id="each kind has its burst"),
        pytest.param([failure(429, 0), failure(429, 60)], [11, 5], id="a repeat within a minute halves"),
        pytest.param([failure(429, 0), failure(429, 60.001)], [11, 7], id="a later one counts as new"),
        pytest.param([failure(429, n) for n in range(6)], [11, 5, 2, 1], id="never below one"),
        pytest.param([failure(429, 0, out_of_money=True)], [], id="out of money cuts nothing"),
        pytest.param([failure(429, 0, too_large=True)], [], id="a request that is too large cuts nothing"),
        pytest.param([failure(429, 0), *steady(31, 60)], [11, 12, 13, 14, 15], id="not to the level that just failed"),
        pytest.param([failure(429, 0), *steady(31, 64)], [11, 12, 13, 14, 15, 16], id="to it after the window"),
        pytest.param(
            [failure(429, 0), *clean(31, 100)], [11, 12], id="a cap that has failed grows no faster than news"
        ),
        pytest.param(
            [failure(429, 0), *steady(31, 64), failure(429, 65), *steady(96, 305)],
            [11, 12, 13, 14, 15, 16, 11, 12, 13, 14, 15],
            id="a level that fails twice is left for four windows",
        ),
        pytest.param(
            [*(failure(429, n) for n in range(5)), *steady(35, 40)],
            [11, 5, 2, 1, 2, 3],
            id="a provider that refused everything has shown no level",
        ),
        pytest.param([failure(500, 0), *clean(31, 40)], [15, 16], id="never above the ceiling"),
        pytest.param(
            [failure(429, 0), *clean(40, 9), failure(429, 41, sent_s=-1), *clean(42, 9)],
            [11],
            id="a failure breaks the run even if it cuts nothing",
        ),
    ],
)
def test_the_rule_in_the_proxy_and_in_the_stream(tmp_path, events, caps):
    books = Books(tmp_path)
    books.store(*events)
    assert proxy_caps(events) == stored_caps(books) == caps


def test_the_count_and_the_last_cut_survive_restarts_and_a_rebuild(tmp_path):
    for events in (THREE_CUTS[:1], THREE_CUTS[1:], THREE_CUTS, clean(55, 6), clean(65, 4)):
        (books := Books(tmp_path)).store(*events)
    reasons = [(11, "429"), (5, "429"), (4, "5xx"), (5, "recovery")]
    assert books.rows("SELECT cap, reason FROM caps ORDER BY changed_at") == reasons
    list(rebuild(books.ledger))
    assert books.rows("SELECT cap, reason FROM caps ORDER BY changed_at") == reasons


def test_429s_from_proxies_that_had_yet_to_hear_of_a_cut_belong_to_it(tmp_path):
    books = Books(tmp_path)
    for first_s, known in ((0, 16), (5, 11)):
        books.store(*(failure(429, first_s + number, fleet_cap=known) for number in range(4)))
    assert stored_caps(books) == [11, 5]


def test_a_rebuild_drops_a_file_of_caps_that_is_torn(tmp_path):
    (books := Books(tmp_path)).store(failure(429, 0))
    [file] = books.snapshot().files("cap")
    (tmp_path / "ledger" / file.path).write_bytes(b"PAR1")
    list(rebuild(books.ledger))
    assert stored_caps(books) == []


def from_now(events):
    """The same events, with their seconds counted from the present."""
    shift = datetime.now(UTC) - START
    for event in events:
        event.ended_at += shift
        event.sent_at = event.sent_at and event.sent_at + shift
    return events


def test_a_429_from_a_fast_clock_neither_cuts_nor_freezes_the_cap(tmp_path):
    books = Books(tmp_path)
    books.store(*from_now([failure(429, -200), failure(429, 5 * 3600)]))
    books.store(*from_now([call for second in range(-130, -100) for call in clean(second, 10)]))
    books.store(*from_now([failure(429, second) for second in range(-5, 0)]))
    assert stored_caps(books) == [11, 12, 13, 14, 15, 16, 11, 5, 2, 1]


def test_a_cut_that_was_stored_with_a_date_ahead_stops_freezing_the_cap(tmp_path, monkeypatch):
    books = Books(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("fleetmeter_streams.caps.LEAD_MAX", timedelta(days=1))
        books.store(*from_now([failure(429, 5 * 3600)]))
    books.store(*from_now([failure(429, -1)]))
    assert stored_caps(books) == [11, 7]


@pytest.mark.parametrize("age_s", [10, 300 * 86_400])
def test_imported_429s_leave_the_cap_alone_also_after_a_rebuild(tmp_path, age_s):
    books = Books(tmp_path)
    (history := tmp_path / "history.ndjson").write_bytes(ndjson(*from_now([failure(429, n - age_s) for n in range(4)])))
    for words in (["import", str(history)], ["rebuild"]):
        assert CliRunner().invoke(main, [*words, "--data", str(tmp_path)]).exit_code == 0
    assert (books.value("SELECT count(*) FROM throttles"), stored_caps(books)) == (4, [])


def test_old_news_from_a_log_leaves_the_cap_alone(tmp_path):
    books = Books(tmp_path)
    lines = ndjson(*from_now([failure(429, -86_400), failure(429, -86_399), failure(503, -1)]))
    books.step.apply([Chunk("log", 0, 1, [lines], [0])])
    assert stored_caps(books) == [15]


@pytest.mark.parametrize(
    ("provider", "call_s", "part_min"),
    [
        pytest.param(lambda: CallsAtOnce(3), 0.5, 0.85, id="3 calls at once"),
        pytest.param(lambda: CallsAtOnce(6), 0.2, 0.85, id="6 calls at once"),
        pytest.param(lambda: CallsAtOnce(13), 2, 0.85, id="13 calls at once"),
        pytest.param(lambda: Bucket(600, burst_s=60), 0.6, 0.95, id="a bucket of a minute's requests"),
        pytest.param(lambda: Bucket(600, burst_s=5), 0.6, 0.8, id="a bucket of five seconds' requests"),
        pytest.param(lambda: SlidingMinute(600), 0.6, 0.8, id="requests in any minute"),
    ],
)
@pytest.mark.parametrize("lag_s", [0, 1.5])
def test_five_minutes_use_most_of_what_the_provider_allows(provider, call_s, part_min, lag_s):
    statuses = simulate(limit := provider(), AimdSettings(), call_s=call_s, spread=0.3, lag_s=lag_s)
    assert statuses[200] >= part_min * limit.allowed(300, call_s)
    assert statuses[429] <= 40


def test_a_local_server_and_another_credential_have_no_part_in_a_cap(tmp_path):
    books = Books(tmp_path)
    local = {"provider": "local", "credential": None}
    books.store(failure(429, 0), failure(429, 1, **local), *clean(40, 10, **local), *clean(41, 10, credential="other"))
    assert books.rows("SELECT credential, cap FROM caps") == [("openai", 11)]


def test_a_cap_grows_to_a_configured_ceiling_with_no_cut_before(tmp_path):
    books = Books(tmp_path, aimd={"start": 4, "ceiling": 6})
    books.store(*clean(0, 40))
    assert stored_caps(books) == proxy_caps(clean(0, 40), books.settings.aimd) == [5, 6]


def test_a_late_report_leaves_the_newest_row_the_cap_that_holds(tmp_path):
    books = Books(tmp_path)
    books.store(failure(429, 10))
    books.store(failure(500, 5))
    assert stored_caps(books) == [11, 10]


class CapFiles(dict):
    """A store that keeps each batch's rows in memory, so that hundreds of histories take a second."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__
    read = dict.__getitem__


def table(kind, events):
    return pa.Table.from_pylist([msgspec.structs.asdict(event) for event in events], all_kinds()[kind].schema)


STEP = st.tuples(
    st.sampled_from([429, 429, 500, "broke", "clean", "clean", "clean", "error"]),
    st.sampled_from([1, 5, 29, 30, 59, 60, 61]),
    st.sampled_from([0, 1, 5, 100]),
    st.integers(1, 25),
    st.booleans(),
)


@settings(max_examples=80)
@given(st.lists(STEP, max_size=20), st.sampled_from([AimdSettings(), AimdSettings(start=5, ceiling=9, clean_calls=3)]))
def test_the_proxy_and_the_stream_agree_however_events_are_batched(steps, rule):
    batches, now_s = [[]], 0
    for kind, gap_s, took_s, count, ends_batch in steps:
        now_s += gap_s
        if kind in ("clean", "error"):
            batches[-1] += clean(now_s, count, outcome="ok" if kind == "clean" else "error")
        else:
            status = 429 if kind == "broke" else kind
            batches[-1].append(failure(status, now_s, now_s - took_s, out_of_money=kind == "broke"))
        batches += [[]] * ends_batch
    store = CapFiles()
    snapshot = SimpleNamespace(store=store, files=lambda kind: list(store))
    for batch in batches:
        calls, throttles = ([event for event in reversed(batch) if type(event) is kind] for kind in (Call, Throttle))
        if rows := fold_caps(snapshot, table("call", calls), table("throttle", throttles), rule):
            store[len(store)] = rows
    folded = [row["cap"] for rows in store.values() for row in rows.to_pylist() if row["reason"]]
    assert folded == proxy_caps([event for batch in batches for event in batch], rule)
