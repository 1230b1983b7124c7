import itertools
import random

import pytest

from fleetmeter_producers.sampler.gpus import gpu_figures, gpu_reading
from fleetmeter_producers.sampler.windows import Series


def windows(readings):
    """`readings` has the time, the utilization and the energy counter of each."""
    (first_s, first), *rest = (
        (time_s, gpu_reading({"gpu": "a"}, {"utilization": utilization}, {"energy_joules": joules}))
        for time_s, utilization, joules in readings
    )
    series = Series(first, first_s)
    return [*(window for time_s, reading in rest for window in series.add(reading, time_s, 30)), *series.close()]


def test_an_idle_card_gives_a_sample_every_five_minutes_and_a_working_one_two_a_minute():
    found = windows((second, 0.9 * (700 < second <= 760), 0) for second in range(1201))
    assert [window.end_s for window in found] == [300, 600, 700, 720, 750, 780, 900, 1200]
    assert [window.means["utilization"] for window in found] == pytest.approx([0, 0, 0, 0.9, 0.9, 0.3, 0, 0])


@pytest.mark.parametrize("seed", range(5))
def test_the_samples_add_up_to_the_counter_through_pauses_and_missing_figures(seed):
    luck = random.Random(seed)
    times_s = list(itertools.accumulate(luck.choices([1, 1.3, 200], [90, 9, 1], k=2000)))
    joules = list(itertools.accumulate(luck.uniform(60, 700) for _ in times_s))
    given = [joules[0], *(each if luck.random() < 0.9 else None for each in joules[1:-1]), joules[-1]]
    found = windows(zip(times_s, luck.choices([0, 1], [30, 1], k=2000), given, strict=True))
    assert sum(gpu_figures(window).get("energy_joules", 0) for window in found) == pytest.approx(joules[-1] - joules[0])
    assert all(one.end_s <= other.start_s for one, other in itertools.pairwise(found))


def test_across_a_pause_only_the_counter_is_known():
    _, pause = windows([(0, 1, 0), (1, 1, 500), (601, 1, 9500)])
    assert (pause.start_s, pause.end_s, gpu_figures(pause)) == (1, 601, {"energy_joules": 9000})


def test_a_counter_that_begins_again_and_a_clock_that_is_set_back_lose_nothing():
    found = windows([(100, 1, 9000), (101, 1, 9500), (102, 1, 200), (50, 1, 300), (51, 1, 400)])
    assert [(each.start_s, each.end_s, each.increases["energy_joules"]) for each in found] == [
        (100, 102, 700),
        (50, 51, 200),
    ]


@pytest.mark.parametrize(
    ("bits", "reasons"),
    [(0x1, None), (0x4, "power_cap"), (0x24, "thermal,power_cap"), (0x48, "thermal"), (0x88, "power_brake")],
)
def test_only_heat_and_power_are_throttling(bits, reasons):
    reading = gpu_reading({}, {"reasons": bits}, {})
    [window] = Series(reading, 29).add(reading, 30, 30)
    assert gpu_figures(window)["throttle_reasons"] == reasons
