"""The options that say how to read a file, which both importers take."""

import codecs
import functools
from pathlib import Path
from typing import Any

import click

from fleetmeter.cli.options import Command
lazy from fleetmeter.ledgers import billing_of
lazy from fleetmeter_control.upload import FileOptions, Upload
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_producers.imports.cells import Conventions
lazy from fleetmeter_producers.imports.fields import Layout
lazy from fleetmeter_producers.imports.source import Source
lazy from fleetmeter_warehouse.reports.ranges import parse_zone


def file_options(function: Command) -> Command:
    """Gives a command `source` and `layout`. It goes right below `with_settings`, and the command defines --tz."""

    @click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
    @click.option(
        "--map",
        "mapped",
        multiple=True,
        metavar="FIELD=COLUMN",
        callback=_pairs,
        help="The column that holds a field. FIELD= alone leaves the field out.",
    )
    @click.option("--set", "constants", multiple=True, metavar="FIELD=VALUE", callback=_pairs, help="For every row.")
    @click.option("--time-format", metavar="FORMAT", help="Such as '%d/%m/%Y %H:%M', where the file leaves doubt.")
    @click.option("--decimal-mark", type=click.Choice([".", ","]), help="Where the file leaves doubt, as in 1.250.")
    @click.option("--encoding", default="utf-8", show_default=True, callback=_encoding, help="Such as cp1252.")
    @click.option("--sheet", help="A workbook's sheet.  [default: the one with the columns]")
    @functools.wraps(function)
    def run(settings: Settings, file: Path, tz: str | None, **options: Any) -> Any:

        take, billing = options.pop, billing_of(settings)
        zone = parse_zone(tz or billing.timezone)
        conventions = Conventions(zone, take("time_format"), take("decimal_mark"), currency=billing.currency)
        source = Source(file, take("encoding"), take("sheet"))
        layout = Layout(conventions, take("mapped"), take("constants"))
        return function(settings, source=source, layout=layout, **options)

    return run


def upload_options(function: Command) -> Command:
    """Gives a command `file`, for an operation that takes one. It goes below `with_books`, and the command has --tz."""

    @click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
    @click.option(
        "--map",
        multiple=True,
        metavar="FIELD=COLUMN",
        help="The column that holds a field. FIELD= alone leaves the field out.",
    )
    @click.option("--set", multiple=True, metavar="FIELD=VALUE", help="For every row.")
    @click.option("--time-format", metavar="FORMAT", help="Such as '%d/%m/%Y %H:%M', where the file leaves doubt.")
    @click.option("--decimal-mark", type=click.Choice([".", ","]), help="Where the file leaves doubt, as in 1.250.")
    @click.option("--encoding", default="utf-8", show_default=True, help="Such as cp1252.")
    @click.option("--sheet", help="A workbook's sheet.  [default: the one with the columns]")
    @functools.wraps(function)
    def run(*arguments: Any, file: Path, **options: Any) -> Any:
        about_file = {name: options.pop(name) for name in FileOptions.__struct_fields__ if name in options}
        return function(*arguments, file=Upload(path=file, **about_file), **options)

    return run


def _pairs(ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for text in texts:
        name, sign, value = text.partition("=")
        if not sign or name in pairs:
            raise click.BadParameter(f"{name!r} is given twice." if sign else f"{text!r} is not {option.metavar}.")
        pairs[name] = value
    return pairs


def _encoding(ctx: click.Context, option: click.Parameter, name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is not an encoding, such as cp1252 or utf-16.") from None
    return codecs.lookup(name).name
