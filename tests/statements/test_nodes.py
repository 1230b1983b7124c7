"""Nodes as fleets have them: several servers, parts of a GPU, monthly rates and servers that span nodes."""

from datetime import timedelta
from decimal import Decimal

import pytest

from tests.support.books import utc
from tests.support.samples import gpu_sample
from tests.support.statements import columns, ran, rows_of

DAY = "--from 2026-10-01 --until 2026-10-02"


def costs(cli, by="model"):
    return dict(cli.books.rows(f"SELECT {by}, sum(cost) FROM gpu_cost GROUP BY ALL"))


def three_servers(gpus=lambda count: {}):
    return (
        ran("a", "2026-10-01T00:00", "2026-10-02T00:00", model="embed", upstream="e", **gpus(1)),
        ran("b", "2026-10-01T08:00", "2026-10-01T16:00", model="big", upstream="b", **gpus(6)),
        ran("c", "2026-10-01T08:00", "2026-10-01T16:00", model="small", upstream="s", **gpus(1)),
    )


@pytest.mark.parametrize(
    "records",
    [
        ["--model embed --gpus 1", "--model big --gpus 6", "--model small --gpus 1"],
        pytest.param(["--upstream e --gpus 1", "--model big --gpus 6"], id="one has the rest"),
    ],
)
def test_each_server_pays_for_its_own_gpus_also_for_calls_already_stored(cli, records):
    cli.books.store(*three_servers())
    cli(f"node gpu-1 --per-gpu-hour 3 --gpus 8 {DAY}")
    for record in records:
        shown = cli(f"node gpu-1 {record} --from 2026-10-01")
    assert "model big:\n  from 2026-10-01" in shown
    assert costs(cli) == {"embed": 72, "big": 144, "small": 24, None: 336}


def test_the_proxys_settings_say_the_same_and_a_record_corrects_them(cli):
    cli.books.store(*three_servers(lambda count: {"server_gpus": count, "assigned_gpus": 8}))
    cli(f"node gpu-1 --per-gpu-hour 3 --gpus 8 {DAY}")
    assert costs(cli) == {"embed": 72, "big": 144, "small": 24, None: 336}
    cli("node gpu-1 --model big --gpus 4 --from 2026-10-01T12:00")
    assert costs(cli) == {"embed": 72, "big": 120, "small": 24, None: 360}


def test_servers_that_were_given_more_than_the_node_has_never_pay_more_than_it_costs(cli):
    cli.books.store(*three_servers(lambda count: {"server_gpus": count, "assigned_gpus": 8}))
    cli(f"node gpu-1 --per-gpu-hour 3 --gpus 4 {DAY}")
    assert costs(cli) == {"embed": 36, "big": 72, "small": 12, None: 168}
    assert "has 4 GPUs" in cli.error(*["node", "gpu-1", "--model", "big", "--gpus", "6", "--from", "2026-10-01"])


def test_fractions_of_a_gpu(cli):
    cli.books.store(*three_servers()[:2])
    cli(f"node gpu-1 --per-gpu-hour 4 --gpus 0.5 {DAY}")
    assert "0.125 GPUs" in cli("node gpu-1 --model embed --gpus 0.125 --from 2026-10-01")
    assert costs(cli) == {"embed": 12, "big": 12, None: 24}


def test_a_server_that_spans_nodes_keeps_both_busy_and_its_tokens_count_once(cli):
    cli.books.store(ran("b", "2026-10-01T08:00", "2026-10-01T16:00", model="big", input_tokens=1000))
    cli(f"node gpu-1 --per-gpu-hour 3 --gpus 8 {DAY}")
    cli(f"node gpu-2 --per-gpu-hour 1 --gpus 8 {DAY}")
    cli("node gpu-2 --model big --head gpu-1 --gpus 4 --from 2026-10-01T10:00")
    assert costs(cli, "node || ' ' || model") == {"gpu-1 big": 192, "gpu-2 big": 24, None: 552}
    assert [row["tokens"] for row in cli.rows("gpus --by model")] == [1000]


def test_correcting_a_rate_keeps_the_end_date_until_that_is_lifted(cli):
    cli("node spot-1 --per-gpu-hour 1.50 --gpus 2 --from 2026-12-10 --until 2026-12-19")
    cli("node spot-1 --per-gpu-hour 1.60 --from 2026-12-10")
    assert costs(cli) == {None: Decimal("691.20")}
    cli("node spot-1 --until never")
    assert columns(rows_of(cli.books, "2026-12"), "allocated_gpu_cost") == [("1689.60",)]


@pytest.mark.parametrize("zone", ["UTC", "Europe/Budapest"])
def test_a_monthly_rate_is_the_same_in_each_month(cli, zone):
    cli(f"billing set --timezone {zone}")
    assert "for 6666.67 USD a month" in cli(
        "node gpu-1 --per-month 6666.67 --gpus 8 --from 2026-09-16 --until 2027-01-01"
    )
    cli.books.store(*three_servers())
    whole = dict.fromkeys((10, 11, 12), Decimal("6666.67"))
    assert costs(cli, "month(day)") == {9: Decimal("3333.335"), **whole}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--per-month 5 --per-gpu-hour 1", "Give one of"),
        ("--model m --gpus 1 --per-gpu-hour 1", "Give one of"),
        ("--model m", "how many GPUs"),
        ("--model m --upstream u --gpus 1", "either its model or its upstream"),
        ("--model m --head n --gpus 1", "another node"),
        ("--per-gpu-hour 1 --gpus 0.0000001", "6 decimal places"),
        ("--per-gpu-hour 1 --gpus nan", "gpus"),
    ],
)
def test_a_record_that_makes_no_sense_is_refused(cli, options, message):
    assert message in cli.error(*f"node n {options}".split())


def test_a_range_in_the_future_is_called_that(cli):
    cli("node gpu-1 --per-gpu-hour 3 --from 2026-10-01")
    assert "in the future" in cli("gpus --since 2099-01-01")


def test_the_cards_energy_is_shared_as_the_cost_is_and_only_while_there_is_one(cli):
    cli.books.store(
        ran("a", "2026-10-01T10:00", "2026-10-01T10:30", input_tokens=2_000_000),
        ran("b", "2026-10-01T10:30", "2026-10-01T10:40", input_tokens=500_000),
        # 400 W for three hours, and fully used in all of the first.
        *(
            gpu_sample(utc("2026-10-01T10:00") + timedelta(minutes=at), 300, power_watts=400, utilization=int(at < 60))
            for at in range(0, 180, 5)
        ),
    )
    cli("node gpu-1 --per-gpu-hour 3 --from 2026-10-01T10:00 --until 2026-10-01T12:00")
    assert columns(cli.rows("gpus --by tenant"), "kwh", "kwh_per_million_tokens") == [(0.6, 0.3), (0.2, 0.4)]
    [node] = cli.rows("gpus")
    assert (node["measured_utilization"], node["unmetered_gpu_seconds"]) == (0.5, pytest.approx(1200, abs=5))
