import random
from dataclasses import astuple
from datetime import date, timedelta

import pytest

from fleetmeter_warehouse.reports.gpu_readings import node_readings
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Database, Reader
from tests.support.books import Books, call, utc
from tests.support.samples import gpu_sample
from tests.support.statements import node_cost

START = utc("2026-12-01T22:00:00")


def at(seconds):
    return START + timedelta(seconds=seconds)


@pytest.fixture
def read(tmp_path):
    def readings(*events, since=None, until=None, daily=False):
        books = Books(tmp_path, billing={"timezone": "Europe/Budapest"})
        costs = (node_cost("2026-01-01T00:00", node=node) for node in {event["node"] for event in events})
        assert not books.store(*events, *costs).rejects
        with Reader(Database(books.ledger)) as reader:
            found = node_readings(reader, TimeRange(since, until), daily=daily)
        return {key if daily else key[1]: pytest.approx(astuple(readings)) for key, readings in found.items()}

    return readings


def test_without_samples_there_are_no_readings(read):
    assert read(call()) == {}


def test_cards_add_up_by_billing_day_and_what_was_not_measured_is_none(read):
    assert read(
        gpu_sample(at(0), 3600, energy_joules=3.6e6, utilization=1),
        gpu_sample(at(0), 1200, gpu="GPU-1", power_watts=300, utilization=0),
        gpu_sample(at(3600), 3600, energy_joules=1.8e6),
        gpu_sample(at(0), node="other", utilization=0.02),
        daily=True,
    ) == {
        (date(2026, 12, 1), "gpu-1"): (1.1, 0.75, 4800, 3600),
        (date(2026, 12, 2), "gpu-1"): (0.5, None, 0, None),
        (date(2026, 12, 1), "other"): (None, 0.02, 30, 0),
    }


def test_a_range_takes_its_part_and_a_card_that_was_sampled_twice_counts_once(read):
    twice = [gpu_sample(at(start), 3600, power_watts=1000, utilization=0) for start in (0, 1, 3600, 3601)]
    assert read(*twice, since=at(1800), until=at(5400)) == {"gpu-1": (1, 0, 3600, 0)}


def test_unmetered_work_matches_a_count_of_the_seconds(read):
    luck, events, metered = random.Random(1), [], set()
    for _ in range(60):
        start, length = luck.randrange(-50, 3000), luck.randint(1, 70)
        events.append(call(sent_at=at(start), ended_at=at(start + length)))
        # A reading may show a call's work for two more seconds.
        metered |= set(range(start, start + length + 2))
    events += [call(sent_at=at(0), ended_at=at(3000), **other) for other in ({"node": "b"}, {"provider": "openai"})]
    events += [gpu_sample(at(start), gpu=gpu, utilization=1) for start in range(0, 3000, 30) for gpu in "ab"]
    assert read(*events) == {"gpu-1": (None, 1, 6000, 2 * len(set(range(3000)) - metered))}


def test_an_exporters_stale_reading_and_a_server_that_spans_nodes_are_not_unmetered_work(read):
    spanning = {
        "type": "server_gpus",
        "node": "tail",
        "head": "gpu-1",
        "model": "smol",
        "gpus": 1,
        "valid_from": START,
    }
    assert read(
        spanning,
        call(sent_at=at(0), ended_at=at(3)),
        gpu_sample(at(2), source="dcgm", utilization=1),
        gpu_sample(at(0), node="tail", utilization=0.1),
    ) == {"gpu-1": (None, 1, 30, 0), "tail": (None, 0.1, 30, 0)}


def test_a_sample_that_is_sent_again_counts_once_and_an_absurd_one_is_set_aside(tmp_path):
    books, sample = Books(tmp_path), gpu_sample(START, energy_joules=5)
    books.store(sample, sample, gpu_sample(at(60), utilization=80), gpu_sample(at(60), -5))
    books.store(sample, sample | {"energy_joules": 6})
    assert books.rows("SELECT energy_joules FROM gpu_samples") == [(5,)]
    assert [fields["node"] for _, _, fields in books.rejects()] == ["gpu-1"] * 3
