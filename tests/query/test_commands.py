import csv
import io
import json
import os
import pty
import select
import signal
import subprocess

import pytest

from fleetmeter_transport.spool import SpoolWriter
from tests.query.fleet import command, get
from tests.support.books import call, ndjson, price, timing
from tests.support.processes import FLEETMETER, child_environment, wait_until


def test_usage_prints_the_table_the_total_and_the_speeds(books):
    def timed(figures, **fields):
        made = call(
            model="qwen3-coder", sent_at="2026-12-01T09:59:57.5Z", input_tokens=1000, output_tokens=50, **fields
        )
        return made, timing(made, **figures)

    books.store(
        price(model="qwen3-coder", per_second="0.0004"),
        *timed({"first_token_ms": 200, "prompt_tps": 1830, "decode_tps": 41.7, "queued_ms": 3.1}, node="node-a"),
        *timed({"first_token_ms": 224}, node="node-a"),
        *timed({"first_token_ms": 1480, "prompt_tps": 260, "decode_tps": 9.8, "queued_ms": 2400}, node="node-b"),
        *timed({"queued_ms": 999.7}, node="node-c"),
        call(tenant="globex", provider="cloud", model="new", input_tokens=7),
    )
    assert command(books, "usage").stdout.splitlines() == [
        "tenant  model        calls  input_tokens  output_tokens  seconds   cost  unpriced_calls",
        "------  -----------  -----  ------------  -------------  -------  -----  --------------",
        "acme    qwen3-coder      4         4,000            200       10  0.004               0",
        "globex  new              1             7              0        0      -               1",
        "",
        "Total: 5 calls, 4,007 input and 200 output tokens, 0.004 USD. "
        "The cost leaves out 1 call with no price; see `fleetmeter prices adopt`.",
        "",
        "Speed, by model (means over the calls that measured each):",
        "  local/qwen3-coder on node-a: first token 212 ms (2 streamed), prompt 1830 tok/s, "
        "decode 41.7 tok/s, queued 3.1 ms",
        "  local/qwen3-coder on node-b: first token 1.48 s (1 streamed), prompt 260 tok/s, "
        "decode 9.8 tok/s, queued 2.40 s",
        "  local/qwen3-coder on node-c: queued 1.00 s",
    ]


def test_the_commands_and_the_api_give_the_same_rows(fleet, api):
    question = {"since": "2026-10-23T07:13", "until": "2026-10-26", "tz": "Asia/Tokyo", "by": "tenant", "node": "gpu-1"}
    options = [f"--{name}={value}" for name, value in question.items()]
    rows = get(api, "usage", **question)["data"]
    assert json.loads(command(fleet, "usage", *options, "--format=json").stdout) == rows
    as_csv = api.get("/v1/usage", params={**question, "format": "csv"}).content
    assert command(fleet, "usage", *options, "--format=csv").stdout_bytes == as_csv
    query = """
        SELECT tenant, count(*) AS calls, sum(input_tokens) AS input_tokens, sum(seconds) AS seconds, sum(cost) AS cost
        FROM calls WHERE ended_at >= '2026-10-23 07:13:00' AND ended_at < '2026-10-26' AND node = 'gpu-1'
        GROUP BY tenant ORDER BY tenant"""
    by_sql = json.loads(command(fleet, "sql", query, "--tz=Asia/Tokyo", "--format=json").stdout)
    assert by_sql == [{name: row[name] for name in by_sql[0]} for row in rows]


def test_an_empty_folder_has_no_calls(books):
    assert command(books, "usage").stdout == "No calls yet.\n"
    assert command(books, "usage", "--format=json").stdout == "[]\n"


def test_names_cannot_drive_a_terminal_or_a_spreadsheet(books):
    made = call(tenant="=1+1", model="\x1b[2J\nsmol\x9b")
    books.store(made, timing(made, queued_ms=1))
    for arguments in (["usage"], ["sql", "FROM calls"], ["sql", "SELECT model::INT FROM calls"]):
        output = command(books, *arguments, color=True).output
        assert "\\u001b[2J" in output and "\x1b" not in output and "\x9b" not in output
    [row] = csv.DictReader(
        io.StringIO(command(books, "sql", "SELECT tenant, -1.5 AS n FROM calls", "--format=csv").stdout)
    )
    assert row == {"tenant": "'=1+1", "n": "-1.5"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["usage", "--by", "tenant,colour"], "by: 'colour' is not one of tenant, job"),
        (["usage", "--since", "last week"], "since: 'last week' is not a date"),
        (["usage", "--tz", "Paris"], "tz: 'Paris' is not a time zone"),
        (["usage", "--outcome", "fine"], "outcome: 'fine' is not one of ok"),
        (["usage", "--tenant", "\udcff"], "tenant: it is not UTF-8"),
        (["sql", "SELECT colour FROM calls"], 'column "colour" not found'),
        (["sql", "SELEC 1"], "syntax error"),
    ],
)
def test_a_mistake_gets_one_line(fleet, arguments, cause):
    done = command(fleet, *arguments)
    assert (done.exit_code, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr


def test_events_that_no_worker_reads_are_mentioned(books, caplog):
    with SpoolWriter(books.settings.spool_dir) as spool:
        spool.append("gpu-1", ndjson(call()))
    command(books, "usage")
    assert "Not counted yet" in caplog.text
    caplog.clear()
    command(books, "worker", "--drain")
    assert "Total: 1 call," in command(books, "usage").stdout
    assert not caplog.text


def test_sql_reads_a_script_and_prints_any_type(books):
    script = """\ufeffCREATE TABLE t AS SELECT 1 AS n; -- as Notepad saves it\r
        SELECT n, 2 AS n, [n] AS list, INTERVAL 90 MINUTES AS span, 0::DECIMAL(38, 12) AS cost, sum(n) AS whole
        FROM t GROUP BY ALL"""
    assert json.loads(command(books, "sql", "--format=json", input=script).stdout) == [
        {"n": 1, "n:1": 2, "list": [1], "span": "1:30:00", "cost": "0.000000000000", "whole": 1}
    ]


def test_only_a_table_is_cut_short(books):
    table = command(books, "sql", "FROM range(1_000_000_000_000)")
    assert (table.stdout.count("\n"), "first 10,000 rows" in table.stderr) == (10_002, True)
    assert len(json.loads(command(books, "sql", "FROM range(20_000)", "--format=json").stdout)) == 20_000


def test_the_prompt(books):
    books.store(call())
    ours, theirs = pty.openpty()
    arguments = [*FLEETMETER, "sql", "--data", books.settings.data]
    # A test run in the background ignores Ctrl-C, and a child would inherit that. It inherits no handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    shell = subprocess.Popen(
        arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=child_environment({"TERM": "dumb"})
    )
    signal.signal(signal.SIGINT, before)

    def answers(typed, expected):
        seen = bytearray()

        def shown():
            while select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 65_536))
            return expected.encode() in seen

        os.write(ours, typed.encode())
        wait_until(shown, expected, timeout_s=60)

    try:
        answers("", "fleetmeter> ")
        answers(".columns calls\n", "Who pays for the call")
        answers("SELECT nothing;\n", "Binder Error")
        answers(".format json\nSELECT ';' AS mark,\ncount(*) AS n FROM calls;\n", '[{"mark":";","n":1}]')
        answers("SELECT 6 * 7 AS started; SELECT count(*) FROM range(1_000_000_000_000_000);\n", '"started":42')
        shell.send_signal(signal.SIGINT)
        answers("", "Stopped.")
        books.store(call())
        answers(".refresh\nSELECT count(*) AS n FROM calls;\n", '[{"n":2}]')
        os.write(ours, b".quit\n")
        assert shell.wait(60) == 0
    finally:
        shell.kill()
        os.close(ours)
        os.close(theirs)
