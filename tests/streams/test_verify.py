import pyarrow as pa
import pytest
from click.testing import CliRunner

from fleetmeter.cli import main
from fleetmeter_core.events.registry import decode_event
from fleetmeter_core.records import Chunk
from fleetmeter_streams import passed_checks, verify
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_transport.spool import SpoolWriter
from fleetmeter_warehouse.kinds import all_kinds, control, node_speed
from fleetmeter_warehouse.ledger import Change
from fleetmeter_warehouse.ledger.controls import control_rows
from tests.support.books import call, ndjson, price


@pytest.fixture
def run(books):
    books.store(price(per_million_output=2), call(id="c", output_tokens=10**6))

    def run(*arguments):
        result = CliRunner().invoke(main, [*arguments, "--data", books.settings.data], catch_exceptions=False)
        return result.exit_code, result.output

    return run


def commit(books, added=(), removed=()):
    books.ledger.commit(books.snapshot(), Change(list(added), list(removed)))


def with_column(rows, name, value):
    return rows.set_column(rows.column_names.index(name), name, pa.array([value], rows[name].type))


def wrong_cost(books, calls):
    rows = with_column(books.ledger.store.read(calls), "cost", 5)
    commit(books, rewrite_calls(books.ledger.store, rows), books.snapshot().with_summaries(calls))


def wrong_aggregate(books, calls):
    rows = with_column(books.ledger.store.read(books.snapshot().summary(calls, "node_speed")), "calls", 9)
    books.ledger.store.write_file(node_speed.KIND, calls.day, calls.name, rows)


def wrong_cost_in_place(books, calls):
    rows = with_column(books.ledger.store.read(calls), "cost", 5)
    books.ledger.store.write_file(all_kinds()["call"], calls.day, calls.name, rows)


def price_that_changed_no_call(books):
    rows = control_rows(
        [decode_event(ndjson(price(id="new", per_million_output=3, set_at="2030-01-01T00:00:00Z")))], []
    )
    commit(books, books.ledger.store.write(control.KIND, rows))


def missing_aggregate(books, calls):
    commit(books, removed=[books.snapshot().summary(calls, "node_speed")])


def stray_aggregate(books, calls):
    commit(books, rewrite_calls(books.ledger.store, books.ledger.store.read(calls))[1:])


@pytest.mark.parametrize(
    ("damage", "difference"),
    [
        (wrong_cost, "1 calls of tenant 'acme' are booked at 5.000000000000, but their prices give 2.000000000000"),
        (wrong_cost_in_place, "are booked at 5.000000000000"),
        (wrong_aggregate, "node_speed.calls differs from the calls: 9 against 1"),
        (missing_aggregate, "1 calls are missing from node_speed"),
        (stray_aggregate, "sums up calls that the ledger does not hold"),
    ],
)
def test_verify_names_what_is_wrong_and_rebuild_mends_it(books, run, damage, difference):
    assert run("verify")[0] == 0
    damage(books, *books.snapshot().files("call"))
    for _ in range(2):
        code, output = run("verify")
        assert code == 1
        assert difference in output
    assert run("rebuild")[0] == 0
    assert run("verify")[0] == 0
    assert books.rows("SELECT sum(cost), (SELECT sum(calls) FROM node_speed) FROM calls") == [(2, 1)]


def test_a_file_that_passed_is_checked_again_under_other_prices(books, run):
    assert run("verify")[0] == 0
    price_that_changed_no_call(books)
    code, output = run("verify")
    assert code == 1
    assert "are booked at 2.000000000000, but their prices give 3.000000000000" in output


def test_what_passed_is_worked_out_again_only_after_an_upgrade(books, run, monkeypatch):
    assert run("verify")[0] == 0
    monkeypatch.setattr(verify, "_misfiled", lambda file, calls: ["a new check fails"])
    assert run("verify")[0] == 0
    monkeypatch.setattr(passed_checks, "_program_digest", lambda: b"a later release")
    assert "a new check fails" in run("verify")[1]


def test_what_verify_remembers_names_nobody_and_may_be_damaged(books, run):
    books.store(call(user="ann-marie"))
    assert run("verify")[0] == 0
    memory = books.settings.data_dir / "verified"
    assert b"ann-marie" not in memory.read_bytes()
    memory.write_bytes(b"torn")
    assert run("verify")[0] == 0


def test_a_call_stored_twice_is_found(books, run):
    assert run("verify")[0] == 0
    commit(books, rewrite_calls(books.ledger.store, books.ledger.store.read(*books.snapshot().files("call"))))
    code, output = run("verify")
    assert code == 1
    assert "1 calls are stored more than once, such as 'c'" in output


def test_a_deleted_file_is_found(books, run, tmp_path):
    assert run("verify")[0] == 0
    (tmp_path / "ledger" / books.snapshot().files("call")[0].path).unlink()
    code, output = run("verify")
    assert code == 1
    assert "cannot be read, and held 1 calls" in output


def test_a_gap_is_found_before_and_after_a_worker_has_passed_it(books, run):
    for _ in range(2):
        SpoolWriter(books.settings.spool_dir).close()
    min(books.settings.spool_dir.glob("*/*.ndjson")).unlink()
    books.step.apply([Chunk("kafka/events/0", 0, 9, [], [], gap="Kafka dropped offsets 0 to 8")])
    code, output = run("verify")
    assert code == 1
    assert "were deleted before they were read" in output
    assert "Kafka dropped offsets 0 to 8" in output


def test_a_folder_that_does_not_exist_does_not_pass(tmp_path):
    result = CliRunner().invoke(main, ["verify", "--data", str(tmp_path / "typo")])
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "There is no ledger in" in result.output
