import io
import json
from datetime import UTC, datetime

import openpyxl
import pytest
from click.testing import CliRunner

from fleetmeter.cli import main
from fleetmeter_warehouse.reports.statements import unstated
from tests.query.fleet import client_of
from tests.support.books import call, mint_key, price
from tests.support.statements import columns, exported, node_cost, two_tenants


def run(command, exit_code=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_from_a_nodes_cost_to_a_closed_month(books, tmp_path):
    books.store(*two_tenants()[1:], call(node="gpu-2", ended_at="2026-10-02T00:00:00Z"))
    books.store(call(node="gpu-2", ended_at="2026-11-01T00:00:00Z"))
    run("node gpu-1 --per-gpu-hour 4.40 --from 2026-10-01T10:00 --until 2026-10-01T12:00")
    assert columns(json.loads(run("gpus --format json").stdout), "node", "utilization") == [("gpu-1", 0.375)]
    assert run("gpus").stdout.splitlines()[2].split()[3:7] == ["0.375", "3.30", "5.50", "8.80"]
    draft = run("export --month 2026-10")
    assert draft.stdout_bytes == exported(books, "2026-10")
    assert "Allocated GPU cost: 8.80 USD, of which 5.50 USD is idle." in draft.stderr

    assert "2026-10 (UTC) is open" in run("close 2026-10 --dry-run").stdout
    assert "2026-10 (UTC) is closed" in run("close 2026-10 --force").stdout
    assert "already closed" in run("close 2026-10", 1).stderr
    run("export --month 2026-10 --output october.xlsx")
    assert (tmp_path / "october.xlsx").read_bytes() == exported(books, "2026-10", "xlsx")


def test_a_node_that_no_call_names_is_pointed_out(books):
    books.store(call())
    assert "no call is on gpu1, but some are on gpu-1" in run("node gpu1 --per-gpu-hour 1").stdout
    assert "No call is on box yet, so that time is idle. Calls are on gpu-1." in run("node box --per-gpu-hour 1").stdout
    assert "o call" not in run("node gpu-1 --per-gpu-hour 1").stdout


def test_a_node_keeps_what_is_left_out(books):
    run("node box --per-gpu-hour 2 --gpus 8 --from 2026-10-01")
    run("node box --per-gpu-hour 3 --from 2026-10-02")
    run("node box --until 2026-10-03")
    assert run("node box").stdout.splitlines()[1:] == [
        "  from 2026-10-01 UTC: 8 GPUs at 2 = 16 USD an hour",
        "  from 2026-10-02 UTC: 8 GPUs at 3 = 24 USD an hour",
        "  from 2026-10-03 UTC: no cost",
    ]
    assert books.value("SELECT sum(cost) FROM gpu_cost") == 24 * (16 + 24)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"close {datetime.now(UTC).year + 1}-01", "has not ended"),
        ("close December", "'December' is not a month"),
        ("export --month 2026-13", "'2026-13' is not a month"),
        ("node n --per-gpu-hour 4,40", "'4,40' is not an amount"),
        ("node n --gpus 2", "--per-gpu-hour"),
        ("node n --per-gpu-hour 1 --from 2026-10-02 --until 2026-10-01", "cannot end before it starts"),
        ("gpus --by team", "'team' is not one of"),
    ],
)
def test_bad_input_names_its_cause_and_stores_nothing(books, command, cause):
    assert cause in run(command, 1).stderr
    assert books.rows("SELECT type FROM audit") == [("billing",)]


def test_a_tenants_key_exports_its_own_lines_only(books):
    key, secret = mint_key("tenant", tenant="a")
    books.store(key, *two_tenants(), price(tenant="b", per_million_output="7.77"))
    with client_of(books) as api:
        assert api.get("/v1/export?month=2026-10").status_code == 401
        api.headers["Authorization"] = f"Bearer {secret}"
        for idle, cost in (("line", "1.65"), ("share", "4.40")):
            rows = api.get(f"/v1/export?month=2026-10&idle={idle}").json()["data"]
            assert columns(rows, "tenant", "allocated_gpu_cost") == [("a", cost)]
        for name in ("csv", "parquet", "focus"):
            assert api.get(f"/v1/export?month=2026-10&format={name}").content == exported(
                books, "2026-10", name, tenant="a"
            )
        book = openpyxl.load_workbook(io.BytesIO(api.get("/v1/export?month=2026-10&format=xlsx").content))
        cells = {value for sheet in book for row in sheet.values for value in row}
        assert cells & {"a", "b", 7.77, 5.5} == {"a"}
        assert api.get("/v1/export?month=2026-10&tenant=b").status_code == 403
        assert api.get("/v1/gpu-cost").status_code == 403


def test_the_routes_answer_as_the_commands_do(books):
    books.store(*two_tenants())
    with client_of(books) as api:
        assert api.get("/v1/gpu-cost?by=day,model").json()["data"] == json.loads(
            run("gpus --by day,model --format json").stdout
        )
        download = api.get("/v1/export?month=2026-10&format=csv")
        assert download.content == run("export --month 2026-10").stdout_bytes
        assert download.headers["content-disposition"] == 'attachment; filename="fleetmeter-2026-10.csv"'
        for question in ("month=10", "month=2026-10&tennant=a", "month=2026-10&idle=hide"):
            assert api.get(f"/v1/export?{question}").status_code == 422


def test_answers_of_one_version_add_up_while_calls_come_but_a_new_setting_shows_at_once(books):
    now = datetime.now(UTC)
    month, start = f"{now:%Y-%m}", f"{now:%Y-%m}-01T00:00:00Z"
    times = {"sent_at": start, "ended_at": start.replace(":00Z", ":00.5Z")}
    books.store(node_cost(start[:16], per_gpu_hour="100000"), call(job="first", **times))
    with client_of(books) as api:

        def ask(route="statement", **parameters):
            return api.get(f"/v1/{route}", params={"month": month, **parameters}).json()

        first = ask(idle="share")
        books.store(call(job="second", **times))
        by_job = ask(idle="share", by="job", version=first["version"])
        assert (by_job["version"], by_job["total"]) == (first["version"], first["total"])
        assert columns(by_job["data"], "job", "amount_due") == [("first", first["total"]["amount_due"])]
        assert ask("explain", version=first["version"])["version"] == first["version"]

        assert ask()["total"]["calls"] == ask(version=10**6)["total"]["calls"] == 2
        books.store(price(per_second="2"))
        assert ask(version=first["version"])["total"]["charges"] == "2.00"


def test_a_past_month_is_added_up_once_until_it_changes(books, monkeypatch):
    books.store(*two_tenants())
    tallied, tally = [], unstated.tally
    monkeypatch.setattr(unstated, "tally", lambda reader, book: tallied.append(book) or tally(reader, book))
    with client_of(books) as api:
        for ended_at, calls, tallies in (("2026-11-05", 2, 1), ("2026-11-06", 2, 1), ("2026-10-06", 3, 2)):
            books.store(call(ended_at=f"{ended_at}T00:00:00Z"))
            assert (api.get("/v1/statement?month=2026-10").json()["total"]["calls"], len(tallied)) == (calls, tallies)


def test_a_first_month_is_told_what_it_lacks_and_nothing_else(cli):
    assert "converted" not in cli("billing set --currency EUR")
    cli.books.store(*two_tenants()[1:])
    assert "no GPU cost, for which nothing is due: 2." in cli("statement --month 2026-10")
    cli("node gpu-1 --per-gpu-hour 1 --from 2026-10-01 --until 2026-10-02")
    assert cli("close 2026-10 --dry-run").endswith("Amount due: 0.75 EUR.\nNothing is in doubt, so it can be closed.\n")
