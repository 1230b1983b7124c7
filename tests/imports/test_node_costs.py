import io
import json
from csv import writer
from datetime import timedelta
from decimal import Decimal

import pytest

from tests.imports.exports import csv
from tests.support.books import call, ndjson, utc

FOCUS = "ChargePeriodStart,ChargePeriodEnd,BilledCost,EffectiveCost,BillingCurrency,ChargeCategory,ChargeClass"
SHEET = csv(
    "Node,GPUs,From,Until,Per GPU hour,Per node hour,Per month,Purchase price,Lifetime,Rack",
    "rented,8,2026-12-01,,2.50,,,,,a",
    "rented,,2026-12-11,2026-12-21,,32,,,,a",
    "leased,2,2026-12-01,,,,1000.50,,,b",
    "owned,8,2026-11-01,,,,,36000,3y,c",
)


def charge(start, hours, cost, resource="i-0a", tags=None, category="Usage", charge_class="NULL", gpus=None):
    times = [f"{utc(start) + timedelta(hours=after):%FT%TZ}" for after in (0, hours)]
    details = json.dumps({"GpuCount": gpus}) if gpus else ""
    return [
        *times,
        0,
        cost,
        "USD",
        category,
        charge_class,
        f"arn:aws:ec2:instance/{resource}",
        json.dumps(tags),
        details,
    ]


def bill(*charges):
    text = io.StringIO()
    writer(text).writerows([[*FOCUS.split(","), "ResourceId", "Tags", "SkuPriceDetails"], *charges])
    return text.getvalue()


def costs(cli, since="2026-12-01", until="2027-01-01"):
    query = (
        f"SELECT node, round(sum(cost), 2) AS cost FROM gpu_cost WHERE day >= '{since}' AND day < '{until}' GROUP BY 1"
    )
    return {row["node"]: Decimal(row["cost"]) for row in cli.rows(f'sql "{query}"')}


def test_a_sheet_has_rented_leased_and_bought_nodes(cli):
    cli.write("rates.csv", SHEET)
    assert cli("nodes import rates.csv --dry-run").startswith("3 nodes: 4 records would be stored.")
    assert cli("nodes import rates.csv").startswith("3 nodes: 4 records stored.\nColumns left out: Rack.")
    assert costs(cli) == {"rented": 240 * 20 + 240 * 32, "leased": Decimal("1000.50"), "owned": 1000}
    assert [row["node"] for row in cli.rows("nodes list")] == ["leased", "owned"]

    cli.write("again.csv", cli("nodes list --history --format csv"))
    version = cli.books.snapshot().version
    cli("nodes import rates.csv")
    assert cli.books.snapshot().version == version
    assert cli("nodes import again.csv --data elsewhere").startswith("3 nodes: 4 records stored.")
    assert cli("nodes list --history --data elsewhere") == cli("nodes list --history")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("n,8,2026-12-01,,2,3,,,,", "line 6: a row needs exactly one of"),
        ("n,8,2026-12-01,,,,,900,3,", "line 6: lifetime must be such as 3y or 36m"),
        ("n,0,2026-12-01,,2,,,,,", "line 6: gpus"),
        ("n,8,2026-12-01,,-2,,,,,", "line 6: per_gpu_hour"),
        ("n,8,,,2,,,,,", "line 6: valid_from is empty"),
        ("leased,2,2026-12-01,,,,7,,,", "lines 4 and 6 give two costs"),
    ],
)
def test_one_bad_row_stores_nothing(cli, row, message):
    cli.write("rates.csv", SHEET + row)
    assert message in cli.error("nodes", "import", "rates.csv")


@pytest.mark.parametrize("start", ["2024-01-01", "2024-01-31T13:00", "2024-08-16"])
def test_a_purchase_adds_up_to_its_price_whenever_it_starts(cli, start):
    cli("billing set --timezone Europe/Berlin")
    cli(f"node owned --purchase-price 250000 --lifetime 18m --gpus 8 --from {start}")
    assert costs(cli, "2020-01-01") == {"owned": 250_000}


def test_a_cloud_bill_gives_each_node_what_its_hours_cost(cli):
    cli.write("calls.ndjson", ndjson(call(node="i-0a")))
    cli("import calls.ndjson")
    spot = {"user:fleetmeter-node": "spot-2"}
    hours = [charge(f"2026-12-10T{hour:02}:00", 1, f"{1 + hour / 100:.2f}", gpus=2) for hour in (0, 1, 2, 7)]
    cli.write(
        "focus.csv",
        bill(
            *hours,
            charge("2026-12-30T22:00", 1, "0.333333", "i-0b", spot),
            charge("2026-12-30T22:00", 4, "8", "vol-1", spot),
            charge("2026-12-01T00:00", 744, "500", "database"),
            charge("2026-12-01T00:00", 744, "9", category="Tax"),
            charge("2026-11-03T00:00", 1, "-1", charge_class="Correction"),
        ),
    )
    output = cli("nodes import focus.csv")
    assert "Taken to have 1 GPU, unless you give --set gpus=N: spot-2." in output
    assert "Left out 500.00 USD for 1 resource with no node's name: arn:aws:ec2:instance/database (500.00)." in output
    assert "not for use: tax (9.00), correction (-1.00)." in output
    assert costs(cli, "2026-11-01") == {"i-0a": Decimal("4.10"), "spot-2": Decimal("8.33")}
    assert cli.rows("sql \"SELECT sum(gpu_seconds)::INT AS s FROM gpu_cost WHERE node = 'i-0a'\"") == [{"s": 8 * 3600}]
    assert "nothing changed" in cli("nodes import focus.csv").lower()


def test_a_bill_replaces_what_was_typed_for_its_time_and_no_more(cli):
    cli("node i-0a --per-gpu-hour 1 --gpus 4 --from 2026-12-01")
    cli("node i-0a --per-gpu-hour 2 --from 2026-12-10T12:00")
    cli("node i-0a --per-gpu-hour 3 --from 2026-12-11T12:00")
    cli.write("focus.csv", bill(charge("2026-12-10T00:00", 24, "10"), charge("2026-12-12T00:00", 24, "30")))
    cli("nodes import focus.csv")
    days = [costs(cli, f"2026-12-{day:02}", f"2026-12-{day + 1:02}").get("i-0a") for day in range(9, 14)]
    assert days == [96, 10, None, 30, 288]
    assert "nothing changed" in cli("nodes import focus.csv").lower()


def test_a_bill_in_another_currency_needs_a_rate(cli):
    cli("billing set --currency EUR")
    cli.write("focus.csv", bill(charge("2026-12-10T00:00", 24, "100")))
    assert "no resource has a node's name" in cli.error("nodes", "import", "focus.csv")
    assert "fleetmeter fx USD RATE --from 2026-12-10" in cli.error("nodes", "import", "focus.csv", "--set", "node=n")
    cli("fx USD 0.92 --from 2026-12-01")
    cli("nodes import focus.csv --set node=n")
    assert costs(cli) == {"n": 92}
