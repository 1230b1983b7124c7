"""The kinds of row in the ledger. Each module here describes one, as its `KIND`."""

import importlib
import pkgutil
from functools import cache

from fleetmeter_warehouse.schema import Kind


@cache
def all_kinds() -> dict[str, Kind]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {module.KIND.name: module.KIND for module in modules}


def summary_kinds() -> list[Kind]:
    return [kind for kind in all_kinds().values() if kind.summarize is not None]
