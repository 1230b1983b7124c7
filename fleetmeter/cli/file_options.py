"""The options that say how to read a file, which every command with one takes."""

import functools
from pathlib import Path
from typing import Any

import click

from fleetmeter.cli.options import Command
lazy from fleetmeter_control.upload import FileOptions, Upload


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
