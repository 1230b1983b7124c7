"""A GPU's readings as a sample, whether they come from NVML or from a DCGM exporter."""

from collections.abc import Mapping

from fleetmeter_core.events.samples import WORKING_UTILIZATION_MIN
from fleetmeter_producers.sampler.windows import Reading, Window

# The bits of NVML's clock event reasons, which DCGM passes on. The others, such as being idle, slow no work.
_POWER_CAP, _HARDWARE_SLOWDOWN, _THERMAL, _POWER_BRAKE = 0x04, 0x08, 0x20 | 0x40, 0x80
_REASONS = ("thermal", "power_cap", "power_brake")


def gpu_reading(
    names: Mapping[str, str | None], gauges: Mapping[str, float | None], counters: Mapping[str, float | None]
) -> Reading:
    """Figures go by their names in a sample. `reasons` has the bits, and a counter named for a reason its seconds."""
    known = {name: value for name, value in gauges.items() if value is not None}
    if "reasons" in known:
        known |= _throttled(int(known.pop("reasons")))
    return Reading(
        {name: text for name, text in names.items() if text},
        # A card that is cut into MIG slices may give no utilization.
        known.get("utilization", 1) >= WORKING_UTILIZATION_MIN,
        known,
        {name: value for name, value in counters.items() if value is not None},
    )


def _throttled(bits: int) -> dict[str, float]:
    braked = bool(bits & _POWER_BRAKE)
    # A hardware slowdown is for heat or for the power brake, and older cards do not say which.
    hot = bool(bits & _THERMAL or (bits & _HARDWARE_SLOWDOWN and not braked))
    return {"thermal": hot, "power_cap": bool(bits & _POWER_CAP), "power_brake": braked}


def gpu_figures(window: Window) -> dict[str, object]:
    seconds, means = window.end_s - window.start_s, window.means
    shares = {name: min(window.increases[name] / seconds, 1) for name in _REASONS if name in window.increases}
    shares |= {name: means[name] for name in _REASONS if name in means}
    figures: dict[str, object] = {
        name: round(mean) if name.endswith("_bytes") else round(mean, 4)
        for name, mean in means.items()
        if name not in _REASONS
    }
    if "energy_joules" in window.increases or "power_watts" in means:
        figures["energy_joules"] = round(
            window.increases.get("energy_joules", means.get("power_watts", 0) * seconds), 3
        )
    if shares:
        figures["throttle_reasons"] = ",".join(name for name in _REASONS if shares.get(name)) or None
        figures["heat_throttled_share"] = round(shares.get("thermal", 0), 4)
        figures["power_throttled_share"] = round(max(shares.get("power_cap", 0), shares.get("power_brake", 0)), 4)
    return figures
