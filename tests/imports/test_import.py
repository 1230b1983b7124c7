import re
from decimal import Decimal

from fleetmeter_control.operations import imports
from fleetmeter_core.settings import Settings
from fleetmeter_producers.imports import events, usage
from fleetmeter_warehouse.ledger import Ledger
from tests.support.books import call, ndjson, price, timing, utc

SET = ("--set", "provider=local", "--set", "model=smol", "--set", "node=gpu-1")
LOG = """\
ended_at,tenant,input_tokens,cached_tokens,prompt
2026-12-02 10:00,acme,100,,hello
2026-12-02 10:00,acme,100,,hello
2026-12-01 09:00,acme,lots,,a secret
2026-12-01 09:00,globex,5,6,a secret
2026-12-01 08:00,globex,7,,hello
"""


def test_identical_rows_are_two_calls_and_bad_ones_are_named_by_line(cli):
    cli.write("log.csv", LOG)
    assert cli.run("import", "log.csv", *SET).splitlines()[:4] == [
        "5 rows: 3 stored, 0 repeated, 2 rejected.",
        "Rejected line 4: input_tokens: 'lots' is not a number.",
        "Rejected line 5: cached_tokens and cache_write_tokens are more than input_tokens, which must include them.",
        "Columns left out: prompt.",
    ]
    assert cli.books.rows("SELECT count(*), sum(input_tokens) FROM calls") == [(3, 207)]
    rejects = cli.books.rejects()
    assert [re.sub(r" \(\w+\)", "", origin) for _, origin, _ in rejects] == ["log.csv, line 4", "log.csv, line 5"]
    assert "secret" not in str(rejects)


def test_the_same_file_commits_nothing_and_a_longer_copy_only_its_new_rows(cli):
    cli.write("log.csv", LOG)
    cli.write("renamed.csv", LOG)
    cli.run("import", "log.csv", *SET)
    version = cli.books.snapshot().version
    assert "0 stored, 3 repeated, 2 rejected.\nRepeated, and counted once: lines 2-3, 6." in cli.run(
        "import", "log.csv", *SET
    )
    cli.run("import", "renamed.csv", *SET)
    assert cli.books.snapshot().version == version

    cli.write("log.csv", LOG + "2026-12-02 10:00,acme,100,,hello\n")
    assert "1 stored, 3 repeated" in cli.run("import", "log.csv", *SET)
    assert cli.books.rows("SELECT count(*), (SELECT count(*) FROM rejects) FROM calls") == [(4, 2)]


def test_identical_rows_stay_apart_across_commits(cli, monkeypatch):
    monkeypatch.setattr(usage, "_ROWS_PER_FETCH", 2)
    monkeypatch.setattr(imports, "BATCH_BYTES_MAX", 1)
    cli.write("log.csv", "ended_at,tenant,queued_ms\n" + "2026-12-01,a,1.5\n" * 4 + "2001-01-01,a,1\n")
    output = cli.run("import", "log.csv", *SET)
    assert "4 stored, 0 repeated, 1 rejected.\nRejected line 6: ended_at is before 2015." in output
    assert cli.books.rows("SELECT count(DISTINCT id), sum(queued_ms) FROM calls") == [(4, 6)]


def test_a_flood_of_rejects_stops_the_import(cli, monkeypatch):
    monkeypatch.setattr(usage, "_ROWS_PER_FETCH", 2)
    monkeypatch.setattr(imports, "BATCH_BYTES_MAX", 1)
    monkeypatch.setattr(imports, "FAULTS_MAX", 1)
    cli.write("log.csv", "ended_at,tenant\n" + "2001-01-01,a\n" * 9)
    assert "stopped after 1 rejects. Line 2: ended_at is before 2015" in cli.error("import", "log.csv", *SET)
    assert len(cli.books.rejects()) == 2


def test_it_says_when_it_took_times_as_utc_and_the_books_are_in_another_zone(cli):
    cli.write("fleetmeter.toml", '[billing]\ntimezone = "Europe/Budapest"\n')
    cli.write("log.csv", LOG)
    cli.write("zoned.csv", LOG.replace(":00,", ":00Z,"))
    assert "taken as UTC" in cli.run("import", "log.csv", "--dry-run", *SET)
    assert "taken as UTC" not in cli.run("import", "log.csv", "--dry-run", "--tz", "UTC", *SET)
    assert "taken as UTC" not in cli.run("import", "zoned.csv", "--dry-run", *SET)


def test_a_dry_run_stores_nothing(cli):
    cli.write("log.csv", LOG)
    assert "3 would be stored, 0 repeated, 2 rejected" in cli.run("import", "log.csv", "--dry-run", *SET)
    assert Ledger(Settings()).snapshot().version == 0


def test_undo_takes_out_one_import_which_can_then_be_made_again(cli):
    cli.write("log.csv", LOG)
    cli.books.store(price(per_million_input="10000"), call(input_tokens=1))
    cli.run("import", "log.csv", *SET)
    mistaken_id = cli.run("import", "log.csv", "--tz", "Asia/Tokyo", *SET).split()[-1]
    assert cli.books.value("SELECT min(ended_at) FROM calls") == utc("2026-11-30T23:00")
    assert mistaken_id in cli.error("import", "log.csv", "--undo")
    assert "Would take out the 3 calls" in cli.run("import", "--undo", mistaken_id, "--dry-run")
    assert "Took out the 3 calls" in cli.run("import", "--undo", mistaken_id)
    assert "Charges changed by -2.07 USD" in cli.run("import", "log.csv", "--undo")
    assert cli.books.value("SELECT sum(cost) FROM calls") == Decimal("0.01")
    assert "No stored call comes from log.csv" in cli.error("import", "log.csv", "--undo")
    assert "3 stored" in cli.run("import", "log.csv", *SET)


def test_a_file_of_events(cli, monkeypatch):
    monkeypatch.setattr(events, "RECORD_BYTES", 1)
    monkeypatch.setattr(imports, "BATCH_BYTES_MAX", 300)
    first, second = call(output_tokens=2, import_id="elsewhere"), call(output_tokens=3)
    lines = (b"\xff not JSON", first, timing(first, queued_ms=1), b"", second, timing(second, queued_ms=2), b'{"type":')
    cli.write("events.ndjson", ndjson(*lines, price(per_million_output="1000000")))
    output = cli.run("import", "events.ndjson")
    assert "3 stored, 0 repeated, 2 rejected" in output
    assert re.findall(r"Rejected line (\d+)", output) == ["1", "7"]
    assert cli.books.rows("SELECT sum(cost), sum(queued_ms) FROM calls") == [(5, 3)]

    version = cli.books.snapshot().version
    assert "lines 2, 5, 8" in cli.run("import", "events.ndjson")
    assert cli.books.snapshot().version == version
    assert "take no --map or --set" in cli.error("import", "events.ndjson", *SET)
    assert "Took out the 2 calls" in cli.run("import", "events.ndjson", "--undo")


def test_mistakes_in_the_command_are_named(cli):
    cli.write("log.csv", LOG)
    assert "no column for node, provider, model" in cli.error("import", "log.csv")
    assert "no column 'Reply'" in cli.error("import", "log.csv", "--map", "output_tokens=Reply", *SET)
    assert "no field 'tokens'" in cli.error("import", "log.csv", "--map", "tokens=prompt", *SET)
    assert "--set status: 'fine' is not a number" in cli.error("import", "log.csv", "--set", "status=fine", *SET)
    assert "is not FIELD=VALUE" in cli.error("import", "log.csv", "--set", "tenant")
    assert "not a time zone" in cli.error("import", "log.csv", "--tz", "Mars", *SET)
    assert "No such file" in cli.error("import", "missing.csv")
    assert not (cli.folder / "fleetmeter-data").exists()
