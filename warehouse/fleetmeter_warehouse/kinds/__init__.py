"""The kinds of row in the ledger. Each module here describes one, as its `KIND`.

A kind of event needs a module only if the stream adds columns to it.
"""

import importlib
import pkgutil
import zlib
from functools import cache

from fleetmeter_core.events.registry import EVENT_KINDS
from fleetmeter_warehouse.schema import Kind, kind_of


@cache
def all_kinds() -> dict[str, Kind]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {kind.name: kind for kind in (*map(kind_of, EVENT_KINDS), *(module.KIND for module in modules))}


def summary_kinds() -> list[Kind]:
    return [kind for kind in all_kinds().values() if kind.is_summary]


@cache
def schema_id() -> str:
    """A checksum of all kinds' columns. It is part of a file's name, so a reader knows which files have the same."""
    columns = sorted((name, kind.schema.names) for name, kind in all_kinds().items())
    return f"{zlib.crc32(repr(columns).encode()):08x}"
