"""An option for each dimension, to choose calls by."""

import functools
from typing import Any

import click

from fleetmeter.cli.options import Command
from fleetmeter_core.dimensions import REPORTED
lazy from fleetmeter_warehouse.reports.selection import Filters


def filter_options(function: Command) -> Command:
    """The command gets them together, as `filters`."""

    @click.option("--tag", multiple=True, metavar="NAME=VALUE", help="Only this tag. Each filter may be repeated.")
    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:

        given = {name: options.pop(name) for name in (*REPORTED, "tag")}
        return function(*arguments, filters=Filters.of(given), **options)

    command: Command = run
    for name, dimension in reversed(REPORTED.items()):
        words = name.replace("_", " ")
        text = f"Only this {words}, such as {dimension.example}."
        command = click.option(f"--{name.replace('_', '-')}", multiple=True, help=text)(command)
    return command
