"""This machine's own cards, through NVIDIA's management library."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

lazy import pynvml

from fleetmeter_producers.sampler.gpus import gpu_reading
from fleetmeter_producers.sampler.windows import Read, Reading


@contextlib.contextmanager
def nvml() -> Iterator[Read]:
    """A function that reads every card. It gives nothing for as long as there is no driver."""
    started = False

    def read() -> list[Reading]:
        nonlocal started
        try:
            if not started:
                pynvml.nvmlInit()
                started = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError:
            return []
        # A card that has fallen off the bus must not hide the others.
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        return [
            _card(handle, uuid) for handle in handles if handle and (uuid := _ask(pynvml.nvmlDeviceGetUUID, handle))
        ]

    try:
        yield read
    finally:
        if started:
            _ask(pynvml.nvmlShutdown)


def _card(handle: object, uuid: str) -> Reading:
    def thousandths(function: Callable[..., int]) -> float | None:
        value = _ask(function, handle)
        return None if value is None else value / 1000

    rates, memory = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle), _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    # Drivers before 535 know these only by their older name.
    reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    gauges = {
        "utilization": rates and min(rates.gpu / 100, 1),
        "memory_used_bytes": memory and memory.used,
        "memory_total_bytes": memory and memory.total,
        "power_watts": thousandths(pynvml.nvmlDeviceGetPowerUsage),
        "power_limit_watts": thousandths(pynvml.nvmlDeviceGetEnforcedPowerLimit),
        "default_power_limit_watts": thousandths(pynvml.nvmlDeviceGetPowerManagementDefaultLimit),
        "temperature_celsius": _ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        "reasons": _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) if reasons is None else reasons,
    }
    names = {"gpu": uuid, "hardware": _ask(pynvml.nvmlDeviceGetName, handle), "source": "nvml"}
    return gpu_reading(names, gauges, {"energy_joules": thousandths(pynvml.nvmlDeviceGetTotalEnergyConsumption)})


def _ask(function: Callable[..., Any], *arguments: object) -> Any:
    """None for a figure that this card or this driver does not give. Some drivers' names for a card are not text."""
    try:
        return function(*arguments)
    except pynvml.NVMLError, UnicodeDecodeError:
        return None
