"""A file that an operation reads, and what its sender says about it."""

import codecs
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fleetmeter_core.events.finance import Billing
from fleetmeter_warehouse.reports.ranges import BadParameter, parse_zone, quoted
lazy from fleetmeter_producers.imports.cells import Conventions
lazy from fleetmeter_producers.imports.fields import Layout
lazy from fleetmeter_producers.imports.source import Source


class FileOptions(msgspec.Struct, kw_only=True):
    map: Annotated[tuple[str, ...], Meta(description="FIELD=COLUMN: the column that holds a field")] = ()
    set: Annotated[tuple[str, ...], Meta(description="FIELD=VALUE: a value for every row")] = ()
    tz: Annotated[str | None, Meta(description="The zone of times that name none")] = None
    time_format: Annotated[str | None, Meta(description="Such as %d/%m/%Y %H:%M, where the file leaves doubt")] = None
    decimal_mark: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    sheet: Annotated[str | None, Meta(description="A workbook's sheet")] = None


class Upload(FileOptions, kw_only=True):
    # On this machine. The API chooses it for the body of a request.
    path: Path

    @property
    def source(self) -> Source:
        try:
            b"a".decode(self.encoding, "replace")
        except LookupError, ValueError:
            problem = f"{quoted(self.encoding)} is not an encoding, such as cp1252 or utf-16."
            raise BadParameter("encoding", problem) from None
        return Source(self.path, codecs.lookup(self.encoding).name, self.sheet)

    def layout(self, billing: Billing, default_tz: str | None = None) -> Layout:
        zone = parse_zone(self.tz or default_tz or billing.timezone)
        conventions = Conventions(zone, self.time_format, self.decimal_mark, currency=billing.currency)
        return Layout(conventions, _pairs("map", self.map, "FIELD=COLUMN"), _pairs("set", self.set, "FIELD=VALUE"))


def _pairs(field: str, texts: tuple[str, ...], form: str) -> dict[str, str]:
    pairs = {}
    for text in texts:
        name, sign, value = text.partition("=")
        if not sign or name in pairs:
            raise BadParameter(field, f"{quoted(name)} is given twice." if sign else f"{quoted(text)} is not {form}.")
        pairs[name] = value
    return pairs
