"""Single calls, a page at a time.

A page starts after the last call of the one before, not at a count, so calls that arrive meanwhile shift nothing.
"""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import pyarrow as pa

from fleetmeter_core.dimensions import DIMENSIONS
from fleetmeter_core.events.fields import Name, Time
from fleetmeter_core.times import from_microseconds, to_microseconds
from fleetmeter_warehouse.catalog import views
from fleetmeter_warehouse.columns import integers
from fleetmeter_warehouse.reports.file_groups import FileGroup, file_groups
from fleetmeter_warehouse.reports.ranges import BadParameter, TimeRange, time_sql
from fleetmeter_warehouse.reports.reader import Answer, Reader, template
from fleetmeter_warehouse.reports.selection import Selection
from fleetmeter_warehouse.sql import identifier, render

Sort = Literal["newest", "oldest", "slowest", "costliest"]

SEARCHED = ("id", *(name for name, dimension in DIMENSIONS.items() if not dimension.choices))

# The column that decides before the time does. Calls that lack it come last.
_RANKED_BY = {"slowest": "seconds", "costliest": "cost"}
_FIRST_WINDOW_US = 10 * 60 * 10**6
_WINDOW_GROWTH = 8


class _Cursor(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    sort: Sort
    rank: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,26}(\.[0-9]{1,12})?\Z")] | None
    ended_at: Time
    node: Name
    id: Name


@dataclass(frozen=True)
class Page:
    sort: Sort = "newest"
    limit: int = 100
    cursor: str | None = None
    search: str | None = None


def calls(reader: Reader, selection: Selection, page: Page) -> Answer:
    cursor = _decode(page.cursor, page.sort) if page.cursor else None
    parts: list[pa.Table] = []
    # One more than the page tells whether another follows.
    missing = page.limit + 1
    for window in _windows(reader, selection.period, page.sort, cursor):
        parts.append(_read(reader, Selection(window, selection.filters), page, cursor, missing))
        if not (missing := missing - len(parts[-1])):
            break
    rows = pa.concat_tables(parts).slice(0, page.limit)
    return Answer(rows, {"next_cursor": None if missing else _encode(rows.slice(len(rows) - 1), page.sort)})


def _windows(reader: Reader, period: TimeRange, sort: Sort, cursor: _Cursor | None) -> Iterator[TimeRange]:
    """The range in ever longer parts, from the end where the page starts. The first is nearly always enough."""
    files = reader.snapshot.files("call", period.since, period.until)
    if sort in _RANKED_BY or not files:
        yield period
        return
    since_us, until_us = files[0].first_us, max(file.last_us for file in files) + 1
    if period.since:
        since_us = max(since_us, to_microseconds(period.since))
    if period.until:
        until_us = min(until_us, to_microseconds(period.until))
    if cursor and sort == "newest":
        until_us = max(since_us, min(until_us, to_microseconds(cursor.ended_at) + 1))
    elif cursor:
        since_us = min(until_us, max(since_us, to_microseconds(cursor.ended_at)))
    length_us = _FIRST_WINDOW_US
    while until_us - since_us > length_us:
        if sort == "newest":
            yield _range(until_us - length_us, until_us)
            until_us -= length_us
        else:
            yield _range(since_us, since_us + length_us)
            since_us += length_us
        length_us *= _WINDOW_GROWTH
    yield _range(since_us, until_us)


def _range(since_us: int, until_us: int) -> TimeRange:
    return TimeRange(from_microseconds(since_us), from_microseconds(until_us))


def _read(reader: Reader, selection: Selection, page: Page, cursor: _Cursor | None, limit: int) -> pa.Table:
    """Finding the calls takes a few columns of the whole range, and showing them takes all columns of a few rows."""
    wanted, parameters = _wanted(reader, selection, page, cursor)
    keys = [*filter(None, [_RANKED_BY.get(page.sort)]), "ended_at", "node", "id"]
    direction = "ascending" if page.sort == "oldest" else "descending"

    def first(group: FileGroup, columns: str, condition: str, order: list[str]) -> pa.Table:
        sql = render(
            template("calls"),
            reader.snapshot,
            columns=columns,
            calls=render(views()["calls"].template, reader.snapshot, call=group.calls),
            conditions=f"{group.in_range} AND {wanted} AND {condition}",
            order=", ".join(f"{key} {'ASC' if page.sort == 'oldest' else 'DESC'} NULLS LAST" for key in order),
            limit=str(limit),
        )
        return group.fetch(reader, sql, parameters)

    def best(parts: list[pa.Table], order: list[str]) -> pa.Table:
        return pa.concat_tables(parts).sort_by([(key, direction) for key in order]).slice(0, limit)

    # Calls that tie up to the time are told apart in the second step.
    every = list(file_groups(reader.snapshot, selection.period))
    found = best([first(group, ", ".join(keys[:-2]), "true", keys[:-2]) for group in every], keys[:-2])
    times_us = sorted(set(integers(found["ended_at"]).tolist()))
    times = {group: own for group in every if (own := _times_in(group, times_us))} or {every[-1]: "NULL"}
    return best([first(group, "*", f"ended_at IN ({own})", keys) for group, own in times.items()], keys)


def _wanted(reader: Reader, selection: Selection, page: Page, cursor: _Cursor | None) -> tuple[str, dict[str, object]]:
    """The condition that a call passes the filters and the search and comes after the cursor, and its parameters."""
    tests = [selection.filters.sql(reader.snapshot)]
    if page.search:
        # A remote model is shown as PROVIDER/MODEL, so people search for that.
        texts = [*map(identifier, SEARCHED), *["provider || '/' || model"] * ("/" in page.search)]
        matches = " OR ".join(f"contains(lower({text}), lower($search))" for text in texts)
        tests.append((f"({matches})", {"search": page.search}))
    if cursor:
        tests.append(_after(cursor))
    return " AND ".join(test for test, _ in tests), {name: value for _, named in tests for name, value in named.items()}


def _times_in(group: FileGroup, times_us: list[int]) -> str:
    own = (time for time in times_us if any(file.first_us <= time <= file.last_us for file in group.files))
    return ", ".join(time_sql(from_microseconds(time_us)) for time_us in own)


def _after(cursor: _Cursor) -> tuple[str, dict[str, object]]:
    sign = ">" if cursor.sort == "oldest" else "<"
    later = f"(epoch_us(ended_at), node, id) {sign} ($last_us, $last_node, $last_id)"
    parameters = {"last_us": to_microseconds(cursor.ended_at), "last_node": cursor.node, "last_id": cursor.id}
    if (rank := _RANKED_BY.get(cursor.sort)) is None:
        return later, parameters
    if cursor.rank is None:
        return f"{rank} IS NULL AND {later}", parameters
    last = f"CAST('{cursor.rank}' AS DECIMAL(38, 12))"
    return f"({rank} < {last} OR {rank} = {last} AND {later} OR {rank} IS NULL)", parameters


def _encode(last_row: pa.Table, sort: Sort) -> str:
    [last] = last_row.to_pylist()
    rank = last[_RANKED_BY[sort]] if sort in _RANKED_BY else None
    cursor = _Cursor(sort, None if rank is None else f"{rank:f}", last["ended_at"], last["node"], last["id"])
    return base64.urlsafe_b64encode(msgspec.json.encode(cursor)).decode()


def _decode(text: str, sort: Sort) -> _Cursor:
    try:
        cursor = msgspec.json.decode(base64.urlsafe_b64decode(text), type=_Cursor)
    except ValueError:
        raise BadParameter("cursor", "it is not the next_cursor of an earlier page.") from None
    if cursor.sort != sort:
        raise BadParameter("cursor", f"it is from a page with sort={cursor.sort}.")
    return cursor
