"""The `fleetmeter` command, which finds its subcommands in `fleetmeter.cli.commands`."""

import gc
import importlib
import keyword
import os
from typing import Any

import click

from fleetmeter.cli import commands
from fleetmeter.cli.options import SERVICES, common_options
from fleetmeter.cli.output import harmless_lines
from fleetmeter_core.errors import FleetmeterError

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(name for summaries in commands.SUMMARIES.values() for name in summaries)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = cmd_name + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = importlib.import_module(f"{commands.__name__}.{module}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for heading, summaries in commands.SUMMARIES.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FleetmeterError as error:
            raise click.ClickException(harmless_lines(str(error))) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            # A missing folder, a full disk or a permission is the user's to mend, and no traceback helps with it.
            cause = f"{error.filename}: {error.strerror}." if error.filename and error.strerror else str(error)
            raise click.ClickException(cause) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="fleetmeter")
@common_options
def main() -> None:
    """Meter a fleet of LLM servers: who used which GPU, what it cost, and how many cards to buy.

    \b
    Try it:           fleetmeter demo
    Meter a server:   fleetmeter up --upstream http://127.0.0.1:8080
    See what it cost: fleetmeter usage --since 168h
    """
    # NumPy would start a thread for each core, which spins for a tenth of a second and is never given any work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if click.get_current_context().invoked_subcommand in SERVICES:
        # Arrow's own allocator keeps a heap for each thread, which grows for hours, and doubles a report's CPU time.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    else:
        # Most of a short command is imports, whose objects all stay. A service wants its collections short instead.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
