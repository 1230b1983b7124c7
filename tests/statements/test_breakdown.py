"""GPU cost, statements and retries by user and by tag. The amounts are worked out by hand."""

import csv
import io
import json

import openpyxl
import pytest

from tests.query.fleet import client_of
from tests.support.books import call, mint_key, price


def half_hour(start, end, tenant, user, project, **fields):
    times = {"sent_at": f"2026-10-01T{start}:00Z", "ended_at": f"2026-10-01T{end}:00Z"}
    return call(tenant=tenant, user=user, tags=project and {"project": project}, output_tokens=10**6, **times, **fields)


@pytest.fixture
def october(cli):
    """One GPU at 4.40 for two hours. Each call has it alone for a quarter hour, and shares it for another."""
    cli("node gpu-1 --per-gpu-hour 4.40 --from 2026-10-01T10:00 --until 2026-10-01T12:00")
    cli.books.store(
        price(per_million_output="0.335"),
        half_hour("10:00", "10:30", "a", "ada", "atlas"),
        half_hour("10:15", "10:45", "a", "=bob", None),
        half_hour("11:00", "11:30", "b", "ada", "atlas"),
    )
    return cli


def figures(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_gpu_cost(october):
    rows = october.rows("gpus --by user,tag.project")
    assert [(row["user"], row["tag.project"], float(row["busy_cost"]), float(row["cost"])) for row in rows] == [
        ("=bob", None, 1.65, 2.64),
        ("ada", "atlas", 3.85, 6.16),
    ]
    [row] = october.rows("gpus --by node --tenant a --tag project=atlas")
    assert (float(row["busy_cost"]), row["tokens"]) == (1.65, 10**6)


def test_the_parts_of_a_line_add_up_to_it_to_the_cent(october):
    names = ("line", "tenant", "charges", "allocated_gpu_cost")
    assert figures(october.rows("export --month 2026-10"), *names) == [
        ("usage", "a", "0.67", "3.30"),
        ("usage", "b", "0.34", "2.20"),
        ("idle", None, "0.00", "3.30"),
    ]
    assert figures(october.rows("export --month 2026-10 --by user"), "user", *names) == [
        ("=bob", "usage", "a", "0.34", "1.65"),
        ("ada", "usage", "a", "0.33", "1.65"),
        ("ada", "usage", "b", "0.34", "2.20"),
        (None, "idle", None, "0.00", "3.30"),
    ]
    shared = october.rows("export --month 2026-10 --idle share --tag project=atlas")
    assert figures(shared, "tenant", "tag.project", "allocated_gpu_cost") == [
        ("a", "atlas", "2.64"),
        ("b", "atlas", "3.52"),
    ]


def test_a_closed_month_keeps_its_totals_when_a_call_comes_late(october):
    october("close 2026-10")
    assert {row["line"] for row in october.rows("export --month 2026-10 --by user")} == {"usage", "idle"}
    october.books.store(half_hour("11:30", "12:00", "b", "cy", None))
    assert figures(
        october.rows("export --month 2026-10 --by user --tenant b"), "line", "user", "calls", "allocated_gpu_cost"
    ) == [
        ("usage", "ada", 1, "2.20"),
        ("usage", "cy", 1, "2.20"),
        ("remainder", None, -1, "-2.20"),
    ]


def test_every_format_has_the_labels_and_a_tenants_key_sees_only_its_own(october):
    books, (key, secret) = october.books, mint_key("tenant", tenant="a")
    books.store(key)
    with client_of(books) as api:
        api.headers["Authorization"] = f"Bearer {secret}"

        def exported(file_format):
            return api.get(f"/v1/export?month=2026-10&by=user,tag.project&format={file_format}").content

        assert figures(csv.DictReader(io.StringIO(exported("csv").decode())), "tenant", "user") == [
            ("a", "'=bob"),
            ("a", "ada"),
        ]
        focus = [
            row for row in csv.DictReader(io.StringIO(exported("focus").decode())) if row["SkuMeter"] == "output_tokens"
        ]
        assert figures(focus, "x_User", "Tags", "BilledCost") == [
            ("'=bob", "", "0.34"),
            ("ada", '{"project":"atlas"}', "0.33"),
        ]
        detail = list(openpyxl.load_workbook(io.BytesIO(exported("xlsx")))["Detail"].iter_rows(min_row=4, max_row=6))
        assert [[(cell.value, cell.data_type) for cell in row[5:6]] for row in detail] == [
            [("User", "s")],
            [("=bob", "s")],
            [("ada", "s")],
        ]
        assert json.loads(exported("json"))["data"][1]["tag.project"] == "atlas"
        assert api.get("/v1/export?month=2026-10&tenant=b").status_code == 403
        assert api.get("/v1/usage?by=&user=ada").json()["total"]["calls"] == 1
        [row] = api.get("/v1/calls?tag=project%3Datlas").json()["data"]
        assert (row["tenant"], row["tags"]) == ("a", {"project": "atlas"})
        assert api.get("/v1/audit").status_code == 403


def test_retries(october):
    october.books.store(half_hour("11:30", "11:31", "a", "ada", "atlas", attempt=1))
    rows = october.rows("retries --by user,tag.project,tag.Project")
    assert figures(rows, "user", "tag.project", "calls", "retries") == [("ada", "atlas", 3, 1), ("=bob", None, 1, 0)]
    assert figures(october.rows("retries --by tenant --user =bob"), "tenant", "calls", "retries") == [("a", 1, 0)]
