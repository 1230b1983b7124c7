"""Which calls a report is about, and how it groups them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.dimensions import REPORTED, TAG_PREFIX, tag_name
from fleetmeter_core.tags import check_tags, split_tag
from fleetmeter_warehouse.columns import Flags, flags
from fleetmeter_warehouse.ledger import Snapshot
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange, quoted
from fleetmeter_warehouse.sql import dimension_sql

# How Python holds the bytes of an argument that it could not decode.
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Filters:
    """For each dimension that is filtered, the values that pass. An empty text stands for null: a call with no job."""

    values: tuple[tuple[str, tuple[str, ...]], ...] = ()

    @classmethod
    def of(cls, given: Mapping[str, Sequence[str] | None]) -> Filters:
        """`given` has dimensions' names, and may have `tag` with values such as `project=atlas`."""
        passing: dict[str, list[str]] = {}
        for name, values in given.items():
            for value in values or ():
                if _UNDECODED.search(value):
                    raise BadParameter(name, "it is not UTF-8.")
                dimension, text = _tag_filter(value) if name == "tag" else (name, value)
                passing.setdefault(dimension, []).append(text)
        _check_dimensions("tag", list(passing), REPORTED)
        for name, texts in passing.items():
            if name in REPORTED and REPORTED[name].choices:
                check_choices(name, texts, REPORTED[name].choices)
        return cls(tuple((name, tuple(texts)) for name, texts in passing.items()))

    @property
    def columns(self) -> set[str]:
        return {name for name, _ in self.values}

    def sql(self, snapshot: Snapshot) -> tuple[str, dict[str, object]]:
        """The condition, and its parameters."""
        tests, parameters = ["true"], dict[str, object]()
        for number, (name, values) in enumerate(self.values):
            named = {f"filter_{number}_{index}": value for index, value in enumerate(values)}
            column = dimension_sql(name, snapshot)
            tests.append(f"({column} IN (${', $'.join(named)}){f' OR {column} IS NULL' if '' in values else ''})")
            parameters |= named
        return " AND ".join(tests), parameters

    def pass_one(self, row: Mapping[str, object]) -> bool:
        return all((row[name] or "") in values for name, values in self.values)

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
    check_choices(name, items := _items(text), choices)
    return items


def parse_by(text: str, choices: Collection[str] = REPORTED) -> tuple[str, ...]:
    """What to group by, such as `user,tag.project`. Any tag may be named besides the choices."""
    _check_dimensions("by", items := _items(text), choices)
    return items


def _items(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def _tag_filter(pair: str) -> tuple[str, str]:
    try:
        name, value = split_tag(pair)
    except ValueError as error:
        raise BadParameter("tag", f"{error}.") from None
    return TAG_PREFIX + name, value


def _check_dimensions(parameter: str, names: Sequence[str], choices: Collection[str]) -> None:
    tags = [tag for name in names if (tag := tag_name(name)) is not None]
    check_choices(parameter, [name for name in names if tag_name(name) is None], [*choices, f"{TAG_PREFIX}NAME"])
    try:
        check_tags(dict.fromkeys(tags, "any"))
    except ValueError as error:
        raise BadParameter(parameter, f"{error}.") from None


def check_choices(name: str, items: Sequence[str], choices: Sequence[str]) -> None:
    for item in items:
        if item not in choices:
            raise BadParameter(name, f"{quoted(item)} is not one of {', '.join(choices)}.")
