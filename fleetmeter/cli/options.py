"""--data, --config, --kafka and --api, which hold for every command, before or after its name."""

import functools
import os
from collections.abc import Callable
from typing import Any

import click

lazy from fleetmeter.config import load_settings

Command = Callable[..., Any]

SERVICES = ("api", "demo", "proxy", "up", "worker")
PORT = click.IntRange(1, 65_535)

_META_KEY = "fleetmeter.cli.options"
_OPTIONS = {
    "data": ("DIR", "The data folder.  [env: FLEETMETER_DATA; default: ./fleetmeter-data]"),
    "config": ("FILE", "The settings.  [env: FLEETMETER_CONFIG; default: ./fleetmeter.toml]"),
    "kafka": ("HOST:PORT", "Kafka's address. Without it no broker is used.  [env: FLEETMETER_KAFKA]"),
    "api": ("URL", "Use this API and not a data folder, with the key in FLEETMETER_API_KEY.  [env: FLEETMETER_API]"),
}


def common_options(function: Command) -> Command:
    for name, (metavar, text) in reversed(_OPTIONS.items()):
        function = click.option(f"--{name}", metavar=metavar, help=text, expose_value=False, callback=_keep)(function)
    return function


def with_settings(function: Command) -> Command:
    """For a command that needs the data folder itself. It gets the common options' `Settings` as its first argument."""

    @functools.wraps(function)
    def run(**options: Any) -> Any:
        context = click.get_current_context()
        # A service is never a client of the API, so the variable does not concern it.
        if "api" in _kept() if context.info_name in SERVICES else api_url():
            raise click.UsageError(
                f"`{context.command_path}` cannot work through the API. "
                "Run it where the data folder is, with --data and without --api."
            )
        return function(load_settings(**given_options()), **options)

    return common_options(run)


def given_options() -> dict[str, str]:
    """The options about settings that this command line gave."""
    return {name: value for name, value in _kept().items() if name != "api"}


def api_url() -> str | None:
    """--api, or else its variable, unless the command line names a data folder or settings."""
    url = _kept().get("api")
    if url and given_options():
        raise click.UsageError(f"Give either --api or --{next(iter(given_options()))}: the API has its own settings.")
    return url or (None if given_options() else os.environ.get("FLEETMETER_API"))


def _kept() -> dict[str, str]:
    return dict(click.get_current_context().meta.get(_META_KEY, {}))


def _keep(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta.setdefault(_META_KEY, {})[option.name] = value
