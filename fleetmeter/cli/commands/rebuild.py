import click

from fleetmeter.cli.options import with_settings
lazy from fleetmeter.cli.progress import progress_bar
lazy from fleetmeter.ledgers import open_ledger
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_streams.rebuild import rebuild
lazy from fleetmeter_streams.step import Step
lazy from fleetmeter_warehouse.ledger import by_day
lazy from fleetmeter_warehouse.summed import call_count


@click.command()
@with_settings
def command(settings: Settings) -> None:
    """Derive costs and aggregates again from the stored events.

    It is safe while traffic flows, and when stopped halfway.
    """

    day_count = len(by_day(open_ledger(settings).snapshot().files("call")))
    step, days = Step(settings), []
    with progress_bar("Rebuilding") as progress:
        for day in rebuild(step.ledger):
            days.append(day)
            progress("Rebuilding", len(days) / max(day_count, 1))
    step.settle()
    calls = call_count(step.ledger.snapshot())
    repriced, change = sum(day.repriced_calls for day in days), sum(day.cost_change for day in days)
    outcome = f"{repriced:,} changed their cost, by {change:+f} in all" if repriced else "No cost changed"
    click.echo(f"Rebuilt {calls:,} calls. {outcome}.")
