"""A file to import, and the table of cells that each format is read into."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleetmeter_core.errors import FleetmeterError

Lines = NDArray[np.int64]

ROWS_PER_BATCH = 65_536
LINE_BYTES_MAX = 4 * 2**20
# Titles and notes may push the header this far down.
HEADER_ROW_MAX = 50


class Fault(NamedTuple):
    """A row that cannot be read."""

    line: int
    reason: str
    cells: Mapping[str, str] | None = None


class Rows(NamedTuple):
    lines: Lines
    columns: Sequence[pa.Array]
    faults: Sequence[Fault]
    share_read: float


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    # Reads the columns at these places in the header.
    read: Callable[[Sequence[int]], Iterator[Rows]]
    # A format that has numbers of its own settles the decimal mark. Text only has a likely one, or none.
    decimal_mark: str | None = "."
    likely_decimal_mark: str | None = None


@dataclass(frozen=True)
class Source:
    path: Path
    encoding: str = "utf-8"
    sheet: str | None = None

    def refusal(self, problem: str) -> FleetmeterError:
        return FleetmeterError(f"{self.path.name}: {problem}")

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[pa.NativeFile, Callable[[], float]]]:
        """The bytes, unpacked if the name says gzip, and a way to ask what share of them has been read."""
        with pa.OSFile(str(self.path)) as raw:
            size = max(raw.size(), 1)
            gzipped = self.path.suffix.lower() == ".gz"
            yield pa.CompressedInputStream(raw, "gzip") if gzipped else raw, lambda: raw.tell() / size

    def text_lines(self, errors: str = "strict") -> Iterator[tuple[str, float]]:
        """Each line, with the share of the file that has been read."""
        with self.opened() as (stream, share_read):
            text = io.TextIOWrapper(stream, self.encoding, errors)
            number, share = 0, 0.0
            try:
                while line := text.readline(LINE_BYTES_MAX):
                    if len(line) == LINE_BYTES_MAX:
                        raise self.refusal(f"line {number + 1} is longer than {LINE_BYTES_MAX // 2**20} MB.")
                    if number % 4096 == 0:
                        share = share_read()
                    yield line if number else line.removeprefix("\ufeff"), share
                    number += 1
            except UnicodeError:
                raise self.wrong_encoding() from None

    def wrong_encoding(self) -> FleetmeterError:
        return self.refusal(
            f"this is not {self.encoding} text. Save it as UTF-8, or name its --encoding, such as cp1252 or utf-16."
        )


def spelling(name: str) -> str:
    """What `Input Tokens`, `inputTokens` and `input_tokens` have in common."""
    return re.sub(r"[\W_]+", "", name).casefold()


def header_score(cells: Sequence[str], expected: frozenset[str]) -> tuple[int, int]:
    """Highest for the row that is the header, given the spellings of the names that it may hold."""
    named = {spelling(cell) for cell in cells} - {""}
    return len(named & expected), len(named)
