"""--data, --config and --kafka, which hold for every command, before or after its name."""

import functools
from collections.abc import Callable
from typing import Any

import click

lazy from fleetmeter.config import load_settings

Command = Callable[..., Any]

PORT = click.IntRange(1, 65_535)

_META_KEY = "fleetmeter.cli.options"
_OPTIONS = {
    "data": ("DIR", "The data folder.  [env: FLEETMETER_DATA; default: ./fleetmeter-data]"),
    "config": ("FILE", "The settings.  [env: FLEETMETER_CONFIG; default: ./fleetmeter.toml]"),
    "kafka": ("HOST:PORT", "Kafka's address. Without it no broker is used.  [env: FLEETMETER_KAFKA]"),
}


def common_options(function: Command) -> Command:
    for name, (metavar, text) in reversed(_OPTIONS.items()):
        function = click.option(f"--{name}", metavar=metavar, help=text, expose_value=False, callback=_keep)(function)
    return function


def with_settings(function: Command) -> Command:
    """Give a command the common options, and pass it the `Settings` that they lead to as its first argument."""

    @functools.wraps(function)
    def run(**options: Any) -> Any:

        return function(load_settings(**given_options()), **options)

    return common_options(run)


def given_options() -> dict[str, str]:
    """The common options that this command line gave."""
    return dict(click.get_current_context().meta.get(_META_KEY, {}))


def _keep(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta.setdefault(_META_KEY, {})[option.name] = value
