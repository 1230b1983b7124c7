from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import PORT, given_options, with_settings

if TYPE_CHECKING:
    from fleetmeter_core.settings import Settings


@click.command("up")
@click.option(
    "--upstream",
    "upstream_urls",
    metavar="URL",
    multiple=True,
    help="A model server to meter, in place of the settings' upstreams. May be repeated.",
)
@click.option("--proxy-port", type=PORT, metavar="PORT", help="Where clients call.  [default: 8400]")
@click.option("--api-port", type=PORT, metavar="PORT", help="Where the dashboard and the API are.  [default: 8401]")
@with_settings
def command(settings: "Settings", upstream_urls: tuple[str, ...], proxy_port: int | None, api_port: int | None) -> None:
    """Run the proxy, the worker and the API, and restart any that dies.

    It needs no broker and no settings file. Ctrl-C stores every call before it exits.

    \b
    fleetmeter up --upstream http://127.0.0.1:8080
    """
    from msgspec.structs import replace

    from fleetmeter.runtime.signals import stop_on_signals
    from fleetmeter.runtime.supervisor import supervised

    settings = replace(
        settings,
        proxy=replace(settings.proxy, port=proxy_port or settings.proxy.port),
        api=replace(settings.api, port=api_port or settings.api.port),
    )
    config = given_options().get("config")
    with stop_on_signals() as stop, supervised(settings, config=config, upstream_urls=upstream_urls) as addresses:
        proxy = f"{addresses.proxy}/v1" if addresses.proxy else "none: give --upstream URL to meter a model server"
        click.echo(f"Proxy      {proxy}\nDashboard  {addresses.api}\nData       {settings.data_dir}")
        if settings.kafka.servers:
            click.echo(f"Kafka      {settings.kafka.servers}, topic {settings.kafka.topic}")
        click.echo("Ready. Ctrl-C stops it, and loses nothing.")
        stop.wait()
