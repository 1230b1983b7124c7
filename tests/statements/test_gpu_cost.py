import itertools
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import pytest

from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.reports.statements.gpu_cost import gpu_cost
from tests.support.books import Books, call, price, utc
from tests.support.statements import compact_each, exported, node_cost, ran, reader_of, two_tenants

COSTS = "SELECT tenant, sum(cost) FROM gpu_cost GROUP BY tenant"
EVERYTHING = "SELECT * FROM gpu_cost ORDER BY ALL"


def test_overlap_is_split_and_the_rest_is_idle(books):
    books.store(*two_tenants())
    assert books.rows("SELECT day, tenant, model, gpu_seconds, cost FROM gpu_cost ORDER BY tenant") == [
        (date(2026, 10, 1), "a", "smol", 1350, Decimal("1.65")),
        (date(2026, 10, 1), "b", "smol", 1350, Decimal("1.65")),
        (date(2026, 10, 1), None, None, 4500, Decimal("5.50")),
    ]


def test_a_late_call_takes_its_share_from_a_compacted_one(books):
    cost, first, late = two_tenants()
    books.store(cost, first)
    compact_each(books)
    assert dict(books.rows(COSTS)) == {"a": Decimal("2.20"), None: Decimal("6.60")}
    books.store(late)
    assert dict(books.rows(COSTS)) == {"a": Decimal("1.65"), "b": Decimal("1.65"), None: Decimal("5.50")}


def test_remote_and_unserved_calls_take_no_gpu(books):
    times = "2026-10-01T10:00", "2026-10-01T11:00"
    books.store(node_cost(*times), ran("a", *times, provider="openai"), ran("b", *times, outcome="refused"))
    assert dict(books.rows(COSTS)) == {None: Decimal("4.40")}
    compact_each(books)
    assert dict(books.rows(COSTS)) == {None: Decimal("4.40")}


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("Europe/Budapest", "2025-10-26", 25),
        pytest.param("America/Havana", "2025-11-02", 25, id="midnight comes twice"),
        pytest.param("America/Santiago", "2025-09-07", 23, id="midnight never comes"),
    ],
)
def test_a_day_with_no_calls_is_idle_for_as_long_as_it_lasts(tmp_path, zone, day, hours):
    books = Books(tmp_path, billing={"timezone": zone})
    books.store(node_cost("2025-09-01T00:00", per_gpu_hour="1", gpus=2))
    assert books.rows(f"SELECT tenant, gpu_seconds, cost FROM gpu_cost WHERE day = '{day}'") == [
        (None, hours * 7200, hours * 2)
    ]


def test_a_cost_without_an_end_counts_up_to_now(books):
    start = datetime.now(UTC) - timedelta(days=2)
    books.store(node_cost("2026-10-01T00:00") | {"valid_from": start.isoformat()})
    seconds = books.value("SELECT sum(gpu_seconds) FROM gpu_cost")
    assert 2 * 86_400 <= seconds <= (datetime.now(UTC) - start).total_seconds()


def test_a_corrected_cost_replaces_the_first(books):
    times = "2026-10-01T10:00", "2026-10-01T11:00"
    books.store(
        node_cost(*times, "2", set_at="2026-10-03T00:00:00Z"), node_cost(times[0], set_at="2026-10-02T00:00:00Z")
    )
    assert dict(books.rows(COSTS)) == {None: 2}


def test_the_report_counts_only_the_tokens_that_the_cost_paid_for(books):
    uncosted = ran("a", "2026-10-01T08:00", "2026-10-01T09:00", output_tokens=5_000_000)
    books.store(*two_tenants(), uncosted, node_cost("2026-10-01T10:00", "2026-10-01T11:00", node="spare"))
    with reader_of(books) as reader:
        nodes, models = (gpu_cost(reader, Selection(), [by]).to_pylist() for by in ("node", "model"))
        [early] = gpu_cost(reader, Selection(TimeRange(until=utc("2026-10-01T10:20"))), []).to_pylist()
    assert [(row["utilization"], row["cost"], row["cost_per_million_tokens"]) for row in nodes] == [
        (0.375, Decimal("8.80"), Decimal("8.80")),
        (0, Decimal("4.40"), None),
    ]
    assert [(row["model"], row["busy_cost"], row["idle_cost"]) for row in models] == [
        ("smol", Decimal("3.30"), Decimal("5.50")),
        (None, 0, Decimal("4.40")),
    ]
    assert (early["gpu_seconds"], early["idle_gpu_seconds"]) == (1200, 1200)


def random_history(chance):
    """A few hours around a month's end, in which calls overlap each other, midnight and changes of rate."""

    def moment():
        grain_us = chance.choice([1, 900_000_000])
        return utc("2026-10-31T17:00") + timedelta(
            microseconds=chance.randrange(8 * 3600 * 10**6) // grain_us * grain_us
        )

    calls, costs = [], []
    for _ in range(chance.randint(10, 30)):
        sent = moment()
        ended = sent + timedelta(microseconds=chance.randrange(chance.choice([10**6, 10**9, 10**10])))
        names = {"tenant": chance.choice("abc"), "model": chance.choice("xy"), "node": chance.choice("mn")}
        calls.append(call(**names, sent_at=sent, ended_at=ended, output_tokens=chance.randrange(10**6)))
    for node in "mn":
        starts = sorted({moment() for _ in range(3)})
        for start in starts:
            end = start + timedelta(microseconds=chance.randrange(3 * 10**10))
            rate = {"per_gpu_hour": f"{chance.random() * 9:.2f}", "gpus": chance.choice([1, 8])}
            costs.append({"type": "node_cost", "node": node, "valid_from": start, "valid_until": end, **rate})
    prices = [price(model=model, valid_from=moment(), per_million_output=f"{chance.random():.4f}") for model in "xyx"]
    return calls, costs, prices


def modelled(calls, costs, zone):
    """Seconds and cost in fractions, by looking at who ran between each two instants at which anything changed."""
    instants = {event[name] for event in calls for name in ("sent_at", "ended_at")}
    instants |= {cost[name] for cost in costs for name in ("valid_from", "valid_until")}
    instants |= {datetime(2026, 11, day, tzinfo=zone).astimezone(UTC) for day in (1, 2)}
    seconds, money = Counter(), Counter()
    for (start, end), node in itertools.product(itertools.pairwise(sorted(instants)), "mn"):
        begun = [cost for cost in costs if cost["node"] == node and cost["valid_from"] <= start]
        if begun and start < begun[-1]["valid_until"]:
            running = [c for c in calls if c["node"] == node and c["sent_at"] <= start < c["ended_at"]]
            payers = [(c["tenant"], c["model"]) for c in running] or [(None, None)]
            share = Fraction((end - start) // timedelta(microseconds=1), 10**6) * begun[-1]["gpus"] / len(payers)
            for payer in payers:
                key = (start.astimezone(zone).date(), node, *payer)
                seconds[key] += share
                money[key] += share * Fraction(begun[-1]["per_gpu_hour"]) / 3600
    return seconds, money


@pytest.mark.parametrize("seed", range(4))
def test_random_overlaps_match_a_model_in_any_order_of_arrival(tmp_path, seed):
    chance, zone = random.Random(seed), ["UTC", "Asia/Kathmandu"][seed % 2]
    calls, costs, prices = random_history(chance)
    at_once, shuffled = (Books(tmp_path / name, billing={"timezone": zone}) for name in "12")
    at_once.store(*prices, *costs, *calls)
    rows = at_once.rows(EVERYTHING)

    seconds, money = modelled(calls, costs, ZoneInfo(zone))
    found = {(day, node, tenant, model): figures for day, node, tenant, _, model, *figures in rows}
    assert found.keys() >= seconds.keys()
    for key, (gpu_seconds, cost) in found.items():
        assert abs(Fraction(gpu_seconds) - seconds[key]) <= Fraction(3, 10**6)
        assert abs(Fraction(cost) - money[key]) <= Fraction(4, 10**12)
    assert sum(Fraction(gpu_seconds) for gpu_seconds, _ in found.values()) == sum(seconds.values())

    events = chance.sample([*calls, *costs, *prices], len(calls) + len(costs) + len(prices))
    for batch in (events[::3], events[1::3]):
        shuffled.store(*batch)
        compact_each(shuffled)
    shuffled.store(*events[2::3])
    statements = [exported(at_once, month, idle="share") for month in ("2026-10", "2026-11")]
    compact_each(at_once)
    assert at_once.rows(EVERYTHING) == shuffled.rows(EVERYTHING) == rows
    compact_each(shuffled)
    assert [exported(shuffled, month, idle="share") for month in ("2026-10", "2026-11")] == statements


def test_thirds_add_up_to_the_bill_exactly(books):
    times = "2026-10-01T10:00", "2026-10-01T11:00"
    books.store(node_cost(*times, "1"), *(ran(tenant, *times) for tenant in "abc"))
    costs = dict(books.rows(COSTS))
    assert (sum(costs.values()), costs[None]) == (1, 0)
