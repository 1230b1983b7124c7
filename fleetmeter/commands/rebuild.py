from typing import TYPE_CHECKING

import click

from fleetmeter.options import with_settings

if TYPE_CHECKING:
    from fleetmeter_core.settings import Settings


@click.command()
@with_settings
def command(settings: "Settings") -> None:
    """Derive costs, aggregates and caps again from the stored events.

    It is safe while traffic flows, and when stopped halfway.
    """
    from rich.console import Console
    from rich.progress import track

    from fleetmeter_streams.rebuild import rebuild
    from fleetmeter_streams.step import Step
    from fleetmeter_warehouse.ledger import by_day

    step = Step(settings)
    day_count = len(by_day(step.ledger.snapshot().files("call")))
    console = Console(stderr=True)
    progress = rebuild(step.ledger, settings.aimd)
    days = list(
        track(progress, "Rebuilding", day_count, console=console, transient=True, disable=not console.is_terminal)
    )
    step.settle()
    calls = sum(file.rows for file in step.ledger.snapshot().files("call"))
    repriced, change = sum(day.repriced_calls for day in days), sum(day.cost_change for day in days)
    outcome = f"{repriced:,} changed their cost, by {change:+f} in all" if repriced else "No cost changed"
    click.echo(f"Rebuilt {calls:,} calls. {outcome}.")
