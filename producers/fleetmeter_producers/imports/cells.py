"""One cell's text to its value. A cell that is wrong raises ValueError, and one with two readings `Ambiguous`."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from string import ascii_uppercase
from zoneinfo import ZoneInfo

from fleetmeter_core.tags import parse_tags
from fleetmeter_core.times import EPOCH

_NOT_MEASURED = frozenset(("", "-", "n/a", "na", "nan", "none", "null", "\\n"))
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_CURRENCY_SIGNS = {"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_AROUND_AMOUNTS = f" {ascii_uppercase}{''.join(_CURRENCY_SIGNS.values())}"

# OpenAI writes zero as 0E-6176.
_EXPONENT = r"(?:[eE](?:[-+]?\d\d?|-\d{3,4}))?"
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} '\u2019]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_TWO_READINGS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")

# Seconds, milliseconds, microseconds or nanoseconds since 1970: for any year that we take, the digits tell which.
_UNIX_TIME = re.compile(r"(\d{10})((?:\d{3}){0,3})(?:\.(\d*))?")
_CLOCK = r"(?:(?:T|,? +)(\d\d?):(\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AP]M)? ?(Z|[-+][\d:]+)?)?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})([-/.]) ?(\d\d?)\2 ?(\d\d?)\.?{_CLOCK}")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(\d{{4}}){_CLOCK}")
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_MONTH_NAMED = re.compile(rf"(?:(\d\d?)[-. ]+)?({'|'.join(_MONTHS)})[A-Z]*\.?(?: (\d\d?),?)?[- ](\d{{4}}){_CLOCK}")
_SINCE = re.compile(r"(days|seconds|ms) since (.+)")
_UTC_WORD = re.compile(r" ?(?:UTC|GMT)$")


class Ambiguous(Exception):
    """No row can be trusted until the user says which reading holds."""


@dataclass(frozen=True)
class Conventions:
    """How a file writes numbers and times. None is where it has not shown."""

    zone: ZoneInfo
    time_format: str | None = None
    decimal_mark: str | None = None
    likely_decimal_mark: str | None = None
    day_first: bool | None = None
    currency: str | None = None

    def text(self, cell: str) -> str | None:
        return unicodedata.normalize("NFC", cell.strip("\0").strip()) or None

    def tags(self, cell: str) -> str | None:
        if _plain(cell).lower() in _NOT_MEASURED or cell == "[]":
            return None
        try:
            tags = parse_tags(self.text(cell) or "")
        except ValueError as error:
            raise ValueError(f"cannot be read: {error}") from None
        return json.dumps(tags, ensure_ascii=False) if tags else None

    def counts(self, cell: str) -> str | None:
        """Such as `web_searches=2`, or a JSON object."""
        pairs = json.loads(cell) if cell.startswith("{") else json.loads(self.tags(cell) or "{}")
        return json.dumps({name: self.whole(str(count)) for name, count in pairs.items()}) if pairs else None

    def keyword(self, cell: str) -> str | None:
        return _plain(cell.strip("\0")).lower() or None

    def flag(self, cell: str) -> bool | None:
        word = _plain(cell).lower()
        if word not in _FLAGS and word not in _NOT_MEASURED:
            raise ValueError("is not true or false")
        return _FLAGS.get(word)

    def whole(self, cell: str) -> int | None:
        # Nobody writes a count with three decimals and a comma.
        number = self._number(cell, unless_shown={",": "."})
        if number is not None and (number != int(number) or abs(number) >= 2**63):
            raise ValueError("is not a whole number" if abs(number) < 2**63 else "is too large")
        return None if number is None else int(number)

    def size(self, cell: str) -> int | None:
        """A count of tokens that may be written 128k or 1m."""
        short = re.fullmatch(r"(\d{1,6}(?:\.\d{1,3})?) ?([km])", cell.strip().lower())
        return int(Decimal(short[1]) * {"k": 10**3, "m": 10**6}[short[2]]) if short else self.whole(cell)

    def fraction(self, cell: str) -> float | None:
        number = self._number(cell, unless_shown={".": self.likely_decimal_mark})
        return None if number is None else float(number)

    def money(self, cell: str) -> Decimal | None:
        if self.currency:
            cell = cell.replace(self.currency, "").replace(_CURRENCY_SIGNS.get(self.currency, ""), "")
        try:
            return self._number(cell, unless_shown={".": self.likely_decimal_mark})
        except ValueError as error:
            raise ValueError(f"{error} (amounts are in {self.currency})") from None

    def time(self, cell: str) -> datetime | None:
        text = _plain(cell)
        if text.lower() in _NOT_MEASURED:
            return None
        try:
            time = self._written_time(text)
        except ValueError, OverflowError:
            if self.time_format:
                raise ValueError(f"is not a time like {self.time_format}") from None
            example = "'days since 1899-12-30' in a spreadsheet" if _is_number(text) else "'%d/%m/%y %H:%M'"
            raise ValueError(f"is not a time like 2026-12-01 10:00. Give a --time-format, such as {example}") from None
        return time if time.tzinfo else time.replace(tzinfo=self.zone)

    def lacks_zone(self, cell: str) -> bool:
        try:
            return self._written_time(_plain(cell)).tzinfo is None
        except ValueError, OverflowError, Ambiguous:
            return False

    def _number(self, cell: str, unless_shown: dict[str, str | None]) -> Decimal | None:
        """`unless_shown` gives the decimal mark to assume for 1.234 and for 1,234, by the sign in it."""
        text = _plain(cell)
        if text.lower() in _NOT_MEASURED:
            return None
        marks = self.decimal_mark
        if marks is None and (unsure := _TWO_READINGS.fullmatch(text)) and not (marks := unless_shown.get(unsure[1])):
            raise Ambiguous("may have thousands or decimals. Give --decimal-mark . or --decimal-mark ,")
        for mark in marks or ".,":
            if _NUMBERS[mark].fullmatch(text):
                return Decimal(re.sub(rf"[^-+\deE{mark}]", "", text).replace(mark, "."))
        raise ValueError("is not a number" + f" with {marks!r} as its decimal mark" * bool(marks and _is_number(text)))

    def _written_time(self, text: str) -> datetime:
        if self.time_format:
            # A workbook's own dates come as ISO text, whatever the format of those that were typed.
            try:
                return self._formatted_time(text, self.time_format)
            except ValueError:
                if not _YEAR_FIRST.fullmatch(text):
                    raise
        if unix := _UNIX_TIME.fullmatch(text):
            return EPOCH + timedelta(seconds=int(unix[1]), microseconds=int(f"{unix[2]}{unix[3] or ''}000000"[:6]))
        text = _UTC_WORD.sub("Z", text.upper())
        if written := _YEAR_FIRST.fullmatch(text):
            year, _, month, day, *clock = written.groups()
        elif written := _YEAR_LAST.fullmatch(text):
            day, sign, month, year, *clock = written.groups()
            if not self._is_day_first(int(day), int(month), sign):
                day, month = month, day
        elif written := _MONTH_NAMED.fullmatch(text):
            day_before, name, day_after, year, *clock = written.groups()
            day, month = day_before or day_after or "", str(_MONTHS.index(name) + 1)
        else:
            return datetime.fromisoformat(text)
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{_iso_clock(*clock)}")

    def _formatted_time(self, text: str, time_format: str) -> datetime:
        if not (relative := _SINCE.fullmatch(time_format)):
            return datetime.strptime(text, time_format)  # noqa: DTZ007
        origin, count = datetime.fromisoformat(relative[2]), float(self._number(text, {".": "."}) or 0)
        if relative[1] == "days":
            # A spreadsheet counts days on the wall clock, and its fractions are good to a millisecond.
            return origin + timedelta(milliseconds=round(count * 86_400_000))
        start = origin.replace(tzinfo=origin.tzinfo or self.zone).astimezone(UTC)
        return start + timedelta(seconds=count / 1000 if relative[1] == "ms" else count)

    def _is_day_first(self, first: int, second: int, sign: str) -> bool:
        if self.day_first is not None:
            return self.day_first
        if sign != "." and first != second and max(first, second) <= 12:
            raise Ambiguous("may have the day or the month first. Give a --time-format, such as '%d/%m/%Y %H:%M'")
        return second <= 12


def decimal_mark_shown(cells: Iterable[str]) -> str | None:
    """The mark that most of the numbers with only one reading have."""
    marked = (_plain(cell).strip(_AROUND_AMOUNTS) for cell in cells if "." in cell or "," in cell)
    readings = ([mark for mark, number in _NUMBERS.items() if number.fullmatch(text)] for text in marked)
    votes = Counter(marks[0] for marks in readings if len(marks) == 1)
    return None if votes["."] == votes[","] else max(".,", key=votes.__getitem__)


def day_first_shown(cells: Iterable[str]) -> bool | None:
    dates = [(int(date[1]), int(date[3])) for cell in cells if (date := _YEAR_LAST.match(cell.strip()))]
    shown = {first > 12 for first, second in dates if max(first, second) > 12}
    return shown.pop() if len(shown) == 1 else None


def _is_number(text: str) -> bool:
    return any(number.fullmatch(text) for number in _NUMBERS.values())


def _plain(cell: str) -> str:
    """With ordinary digits and spaces in place of wide and no-break ones."""
    return unicodedata.normalize("NFKC", cell).strip()


def _iso_clock(hour: str | None, rest: str | None, half: str | None, offset: str | None) -> str:
    hours = int(hour or 0)
    if half:
        hours = hours % 12 + 12 * (half == "PM")
    return f"{hours:02}:{rest or '00'}{offset or ''}"
