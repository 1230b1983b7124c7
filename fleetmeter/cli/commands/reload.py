import click

from fleetmeter.cli.options import with_settings
lazy from fleetmeter.runtime.reloads import reload_all
lazy from fleetmeter_core.errors import FleetmeterError
lazy from fleetmeter_core.settings import Settings


@click.command("reload")
@with_settings
def command(settings: Settings) -> None:
    """Make the proxy and the API on this data folder read their settings again. No call is dropped.

    Settings that are wrong change nothing. SIGHUP does the same, and answers in the process's log.

    \b
    fleetmeter reload
    """

    failures = []
    for role, answer in reload_all(settings):
        if answer.applied:
            click.echo("\n".join(f"{role}: {line}" for line in answer.lines))
        else:
            failures.append(f"{role}: {' '.join(answer.lines)}")
    if failures:
        raise FleetmeterError(" ".join(failures))
