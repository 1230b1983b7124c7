"""A stand-in for the driver's libnvidia-ml. NVIDIA's own `pynvml` calls it as it would call that library."""

import contextlib
import ctypes
import time
from dataclasses import dataclass, field
from unittest import mock

import pynvml


@dataclass
class Card:
    """Its energy counter is the integral of the power that `draw` sets."""

    uuid: str = "GPU-0"
    percent: int = 0
    watts: float = 70
    reasons: int = 0
    # The library's functions that this card does not support.
    lacks: tuple[str, ...] = ()
    # What the counter showed at each reading, in joules.
    counted: list[float] = field(default_factory=list)
    _since: tuple[float, float] = field(default_factory=lambda: (time.time(), 5e6))

    def draw(self, watts, percent):
        self._since = time.time(), self.joules()
        self.watts, self.percent = watts, percent

    def joules(self):
        since, joules = self._since
        return joules + self.watts * (time.time() - since)

    def answer(self, function):
        if function == "GetTotalEnergyConsumption":
            self.counted.append(self.joules())
            return {"value": round(self.counted[-1] * 1000)}
        return {
            "GetUUID": {"value": self.uuid.encode()},
            "GetName": {"value": b"NVIDIA H100 80GB HBM3"},
            "GetUtilizationRates": {"gpu": self.percent},
            "GetMemoryInfo": {"used": 60 * 2**30, "total": 80 * 2**30},
            "GetPowerUsage": {"value": round(self.watts * 1000)},
            "GetEnforcedPowerLimit": {"value": 500_000},
            "GetPowerManagementDefaultLimit": {"value": 700_000},
            "GetTemperature": {"value": 61},
            "GetCurrentClocksEventReasons": {"value": self.reasons},
            "GetCurrentClocksThrottleReasons": {"value": self.reasons},
        }[function]


class _Library:
    def __init__(self, cards):
        self._cards = cards

    def nvmlInitWithFlags(self, flags):
        return pynvml.NVML_SUCCESS

    def nvmlShutdown(self):
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self._cards)
        return pynvml.NVML_SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        ctypes.c_void_p.from_buffer(handle._obj).value = index.value + 1
        return pynvml.NVML_SUCCESS

    def __getattr__(self, name):
        def function(handle, *arguments):
            card, asked = self._cards[ctypes.cast(handle, ctypes.c_void_p).value - 1], name.removeprefix("nvmlDevice")
            if asked in card.lacks:
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            # The answer goes into the argument that is passed by reference, or else into a buffer for text.
            target = getattr(arguments[-1], "_obj", arguments[0])
            for member, value in card.answer(asked).items():
                setattr(target, member, value)
            return pynvml.NVML_SUCCESS

        return function


@contextlib.contextmanager
def driver(*cards):
    with mock.patch.multiple(pynvml, nvmlLib=_Library(cards), _nvmlGetFunctionPointer_cache={}):
        yield


@contextlib.contextmanager
def no_driver():
    with mock.patch.multiple(pynvml, nvmlLib=None, CDLL=mock.Mock(side_effect=OSError)):
        yield
