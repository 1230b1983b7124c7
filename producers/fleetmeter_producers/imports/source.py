"""A file to import, and the table of cells that each format is read into."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleetmeter_core.errors import BadFile

Lines = NDArray[np.int64]

ROWS_PER_BATCH = 65_536
BYTES_PER_BATCH = 16 * 2**20
LINE_BYTES_MAX = 4 * 2**20
# As many as a spreadsheet has.
COLUMNS_MAX = 16_384
# A file with more is being read wrongly, and its rows would only flood `rejects`.
FAULTS_MAX = 100_000
# Logs shrink to a tenth or a fiftieth, and one byte over and over to a thousandth. A small file may be anything.
GZIP_RATIO_MAX = 250
GZIP_BYTES_FREE = 64 * 2**20

_PARQUET_MARK = b"PAR1"
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Fault(NamedTuple):
    """A row that cannot be read."""

    line: int
    reason: str
    cells: Mapping[str, str] | None = None


class CellRows(NamedTuple):
    lines: Lines
    columns: Sequence[pa.Array]
    faults: Sequence[Fault]
    share_read: float


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    # Reads the columns at these places in the header.
    read: Callable[[Sequence[int]], Iterator[CellRows]]
    # A format that has numbers of its own settles the decimal mark. Text only has a likely one, or none.
    decimal_mark: str | None = "."
    likely_decimal_mark: str | None = None


@dataclass(frozen=True)
class Source:
    path: Path
    encoding: str = "utf-8"
    sheet: str | None = None

    def refusal(self, problem: str) -> BadFile:
        return BadFile(f"{self.path.name}: {problem}")

    @cached_property
    def format(self) -> Literal["parquet", "workbook", "text"]:
        """Asking refuses a file that cannot be read to its end."""
        if self.path.exists() and not self.path.is_file():
            raise self.refusal("a pipe cannot be imported, since it is read more than once. Save it as a file.")
        with self.path.open("rb") as file:
            mark = file.read(4)
        if self._is_gzipped:
            self._check_gzip()
        return "parquet" if mark == _PARQUET_MARK else "workbook" if mark in _WORKBOOK_MARKS else "text"

    @property
    def saved_at(self) -> datetime:
        return datetime.fromtimestamp(self.path.stat().st_mtime, UTC)

    def check_width(self, columns: int) -> None:
        if columns > COLUMNS_MAX:
            raise self.refusal(f"it has over {COLUMNS_MAX:,} columns.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[pa.NativeFile, Callable[[], float]]]:
        """The bytes, unpacked if the name says gzip, and a way to ask what share of them has been read."""
        with pa.OSFile(str(self.path)) as raw:
            size = max(raw.size(), 1)
            yield pa.CompressedInputStream(raw, "gzip") if self._is_gzipped else raw, lambda: raw.tell() / size

    def blocks(self) -> Iterator[bytes]:
        with self.opened() as (stream, _):
            while block := stream.read(LINE_BYTES_MAX):
                yield block

    def text_lines(self, errors: str = "strict") -> Iterator[tuple[str, float]]:
        """Each line, with the share of the file that has been read."""
        with self.opened() as (stream, share_read):
            text = io.TextIOWrapper(stream, self.encoding, errors)
            number, share = 0, 0.0
            try:
                while line := text.readline(LINE_BYTES_MAX):
                    if len(line) == LINE_BYTES_MAX:
                        raise self.refusal(f"line {number + 1} is longer than {LINE_BYTES_MAX // 2**20} MiB.")
                    if number % 4096 == 0:
                        share = share_read()
                    yield line if number else line.removeprefix("\ufeff"), share
                    number += 1
            except UnicodeError:
                raise self.wrong_encoding() from None

    def wrong_encoding(self) -> BadFile:
        return self.refusal(
            f"this is not {self.encoding} text. Save it as UTF-8, or name its --encoding, such as cp1252 or utf-16."
        )

    @property
    def _is_gzipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    def _check_gzip(self) -> None:
        bytes_max = max(GZIP_BYTES_FREE, GZIP_RATIO_MAX * self.path.stat().st_size)
        try:
            if any(size > bytes_max for size in accumulate(map(len, self.blocks()))):
                raise self.refusal(
                    f"it unpacks to over {GZIP_RATIO_MAX} times its size. If it is sound, unpack it first."
                )
        except OSError as error:
            raise self.refusal(f"this is not a whole gzip file: {error}.") from None
