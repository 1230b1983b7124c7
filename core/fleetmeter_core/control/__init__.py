"""Control events: prices, node costs, budgets, keys, data rules and closings."""

import importlib
import pkgutil
from functools import cache

from fleetmeter_core.control.base import ControlEvent


@cache
def control_types() -> dict[str, type[ControlEvent]]:
    """Each control event that this package's modules define, by its `type` on the wire."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {str(kind.__struct_config__.tag): kind for kind in ControlEvent.__subclasses__()}
