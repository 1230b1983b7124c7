"""Users and tags in usage logs."""

import json

import duckdb
import pytest

COMMON = ["--set", "tenant=a", "--set", "node=n", "--set", "provider=local", "--set", "model=m"]
STORED = "SELECT user, tags FROM calls ORDER BY ended_at"
EXPECTED = [("ada", {"env": "prod", "project": "atlas"}), (None, {"project": "a,b"}), ("bob", None)]
TIMES = [f"2026-12-01T10:00:0{second}Z" for second in range(3)]


@pytest.mark.parametrize(
    ("header", "rows", "options"),
    [
        ("User,Tags", ['ada,"project=atlas, env=prod"', ',"{""project"": ""a,b""}"', "bob,-"], []),
        ("user,tag.project,tags.env", ["ada,atlas,prod", ',"a,b",', "bob,,"], []),
        (
            "Who,Team,tags",
            ["ada,atlas,env=prod", ',"a,b",project=loses', "bob,,"],
            ["--map", "user=Who", "--map", "tag.project=Team"],
        ),
    ],
)
def test_csv(cli, header, rows, options):
    cli.write("u.csv", "\n".join([f"ended_at,{header}", *map(",".join, zip(TIMES, rows, strict=True))]))
    assert "3 stored, 0 repeated, 0 rejected" in cli.run("import", "u.csv", *COMMON, *options)
    assert cli.books.rows(STORED) == EXPECTED


@pytest.mark.catalog
def test_json_lines_and_parquet_give_the_same_calls(cli):
    rows = ({"ended_at": time, "user": user, "tags": tags} for time, (user, tags) in zip(TIMES, EXPECTED, strict=True))
    cli.write("u.jsonl", "\n".join(map(json.dumps, rows)))
    cli.run("import", "u.jsonl", *COMMON)
    assert cli.books.rows(STORED) == EXPECTED
    with duckdb.connect("fleetmeter-data/fleetmeter.duckdb", read_only=True) as views:
        views.execute("COPY (SELECT ended_at, user, tags FROM calls) TO 'u.parquet'")
    cli.run("import", "u.jsonl", "--undo")
    assert "3 stored" in cli.run("import", "u.parquet", *COMMON, "--set", "tag.Project=all")
    assert cli.books.rows(STORED) == [(user, (tags or {}) | {"Project": "all"}) for user, tags in EXPECTED]


def test_a_label_that_cannot_be_read_is_named_and_its_row_is_stored(cli):
    cli.write("u.csv", f"ended_at,user,tags\n{TIMES[0]},{'x' * 513},a=1\n{TIMES[1]},ada,urgent\n")
    said = cli.run("import", "u.csv", *COMMON)
    assert "2 stored, 0 repeated, 0 rejected" in said
    assert "1 row went without user. Line 2:" in said
    assert "1 row went without tags. Line 3: 'urgent' cannot be read: 'urgent' is not NAME=VALUE." in said
    assert cli.books.rows(STORED) == [(None, {"a": "1"}), ("ada", None)]
