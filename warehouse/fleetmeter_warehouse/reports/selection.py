"""Which calls a report is about, and how it groups them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.traffic import Outcome
from fleetmeter_warehouse.columns import Flags, flags
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange, quoted

DIMENSIONS = ("tenant", "job", "node", "provider", "model", "outcome")

# How Python holds the bytes of an argument that it could not decode.
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Filters:
    """For each column that is filtered, the values that pass. An empty text stands for null: a call with no job."""

    values: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @classmethod
    def of(cls, given: Mapping[str, Sequence[str] | None]) -> "Filters":
        check_choices("outcome", given.get("outcome") or (), get_args(Outcome))
        for name, values in given.items():
            if any(map(_UNDECODED.search, values or ())):
                raise BadParameter(name, "it is not UTF-8.")
        return cls(tuple((name, tuple(values)) for name, values in given.items() if values))

    @property
    def columns(self) -> set[str]:
        return {name for name, _ in self.values}

    def sql(self) -> tuple[str, dict[str, object]]:
        """The condition, and its parameters."""
        tests, parameters = ["true"], dict[str, object]()
        for name, values in self.values:
            named = {f"{name}_{index}": value for index, value in enumerate(values)}
            tests.append(f"({name} IN (${', $'.join(named)}){f' OR {name} IS NULL' if '' in values else ''})")
            parameters |= named
        return " AND ".join(tests), parameters

    def passes(self, rows: pa.Table) -> Flags:
        passing = np.ones(len(rows), bool)
        for name, values in self.values:
            passing &= flags(pc.is_in(rows[name], pa.array([value or None for value in values], pa.string())))
        return passing


@dataclass(frozen=True)
class Selection:
    period: TimeRange = field(default_factory=TimeRange)
    filters: Filters = field(default_factory=Filters)


def parse_list(name: str, text: str, choices: Sequence[str]) -> tuple[str, ...]:
    """Such as `tenant,model`."""
    items = tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))
    check_choices(name, items, choices)
    return items


def check_choices(name: str, items: Sequence[str], choices: Sequence[str]) -> None:
    for item in items:
        if item not in choices:
            raise BadParameter(name, f"{quoted(item)} is not one of {', '.join(choices)}.")
