"""How a spool accounts for its calls, so that the ledger can tell which never arrived.

A spool's writer numbers the calls of each record key from 0. The numbers travel with the records, and the ledger keeps
the ranges that it has received. A hole between two ranges is a loss. An empty range, which a writer adds each quarter
hour and when it stops, says how far the numbering has got, and so reveals a loss at the end.
"""

from collections.abc import Iterable
from typing import Annotated

import msgspec

# Every time zone's months end on a quarter hour.
REPORT_INTERVAL_S = 900

# As a time in microseconds, this is in the year 4253.
_Whole = Annotated[int, msgspec.Meta(ge=0, le=2**56)]


class SpoolCount(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The calls with the numbers from `first_call` up to `end_call`, and when they were written."""

    # These three name one numbering.
    node: str
    record_key: str
    opened_at_us: _Whole

    first_call: _Whole
    end_call: _Whole
    started_at_us: _Whole
    ended_at_us: _Whole
    # No call will follow.
    closed: bool = False

    @property
    def numbering(self) -> tuple[str, str, int]:
        return self.node, self.record_key, self.opened_at_us

    def next(self, calls: int, at_us: int, *, closed: bool = False) -> SpoolCount:
        end = self.end_call
        return SpoolCount(self.node, self.record_key, self.opened_at_us, end, end + calls, at_us, at_us, closed)


def joined(counts: Iterable[SpoolCount]) -> list[SpoolCount]:
    """The same ranges, with each that goes on from the one before it joined to that."""
    # Each range as its first and its last part, since a struct for each step would take twice as long.
    ranges: list[list[SpoolCount]] = []
    growing: dict[tuple[str, str, int], list[SpoolCount]] = {}
    for count in counts:
        ends = growing.get(count.numbering)
        if ends and ends[0].first_call <= count.first_call <= ends[1].end_call:
            if count.end_call > ends[1].end_call or (count.end_call == ends[1].end_call and not ends[1].closed):
                ends[1] = count
        else:
            ranges.append(ends := [count, count])
            growing[count.numbering] = ends
    return [
        msgspec.structs.replace(last, first_call=first.first_call, started_at_us=first.started_at_us)
        for first, last in ranges
    ]
