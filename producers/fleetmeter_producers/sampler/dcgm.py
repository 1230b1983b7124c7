"""The cards that a DCGM exporter publishes."""

from collections import defaultdict
from statistics import fmean

from fleetmeter_producers.sampler.gpus import gpu_reading
from fleetmeter_producers.sampler.scrape import scrape
from fleetmeter_producers.sampler.windows import Reading

_MIB = 2**20
# Each metric with its figure, and the factor that gives the figure's unit. Of two for one figure, the later holds.
_GAUGES = {
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": ("utilization", 1),
    "DCGM_FI_DEV_GPU_UTIL": ("utilization", 0.01),
    "DCGM_FI_DEV_POWER_USAGE": ("power_watts", 1),
    "DCGM_FI_DEV_POWER_MGMT_LIMIT": ("power_limit_watts", 1),
    "DCGM_FI_DEV_POWER_MGMT_LIMIT_DEF": ("default_power_limit_watts", 1),
    "DCGM_FI_DEV_GPU_TEMP": ("temperature_celsius", 1),
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": ("reasons", 1),
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": ("reasons", 1),
}
_COUNTERS = {
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ("energy_joules", 1e-3),
    "DCGM_FI_DEV_THERMAL_VIOLATION": ("thermal", 1e-9),
    "DCGM_FI_DEV_POWER_VIOLATION": ("power_cap", 1e-9),
}
_USED, _FREE, _RESERVED = _MEMORY = ("DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_FB_FREE", "DCGM_FI_DEV_FB_RESERVED")

# By metric, its value for each MIG slice. A whole card is one slice.
_Card = defaultdict[str, dict[str | None, float]]


def read_dcgm(url: str) -> list[Reading]:
    cards = defaultdict[tuple[str, str | None], _Card](lambda: defaultdict(dict))
    for sample in scrape(url, [*_GAUGES, *_COUNTERS, *_MEMORY]):
        labels = sample.labels
        # A card comes once for each pod that shares it, with the same values.
        if gpu := labels.get("UUID") or labels.get("gpu"):
            cards[gpu, labels.get("modelName")][sample.name][labels.get("GPU_I_ID")] = sample.value
    return [_reading(gpu, hardware, card) for (gpu, hardware), card in cards.items()]


def _reading(gpu: str, hardware: str | None, card: _Card) -> Reading:
    # Slices repeat their card's power, energy and temperature. Only memory is each one's own.
    gauges, counters = (
        {figure: factor * fmean(card[name].values()) for name, (figure, factor) in table.items() if name in card}
        for table in (_GAUGES, _COUNTERS)
    )
    if _USED in card and _FREE in card:
        used, free, reserved = (_MIB * sum(card[name].values()) for name in _MEMORY)
        gauges |= {"memory_used_bytes": used, "memory_total_bytes": used + free + reserved}
    return gpu_reading({"gpu": gpu, "hardware": hardware, "source": "dcgm"}, gauges, counters)
