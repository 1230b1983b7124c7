import click
lazy from msgspec.structs import replace

from fleetmeter.cli.commands.proxy import slots_option
from fleetmeter.cli.options import PORT, given_options, with_settings
lazy from fleetmeter.config import with_upstreams
lazy from fleetmeter.runtime.signals import reload_on_hangup, stop_on_signals
lazy from fleetmeter.runtime.supervisor import supervised
lazy from fleetmeter_core.settings import Settings


@click.command("up")
@click.option(
    "--upstream",
    "upstream_urls",
    metavar="URL",
    multiple=True,
    help="A model server to meter, in place of the settings' upstreams. May be repeated.",
)
@slots_option
@click.option("--host", help="The address to listen on. Any but loopback needs keys.  [default: 127.0.0.1]")
@click.option("--proxy-port", type=PORT, metavar="PORT", help="Where clients call.  [default: 8400]")
@click.option("--api-port", type=PORT, metavar="PORT", help="Where the dashboard and the API are.  [default: 8401]")
@with_settings
def command(
    settings: Settings,
    upstream_urls: tuple[str, ...],
    slots: int | None,
    host: str | None,
    proxy_port: int | None,
    api_port: int | None,
) -> None:
    """Run the proxy, the worker and the API, and restart any that dies.

    It needs no broker and no settings file. Ctrl-C lets calls finish, and stores them before it exits.

    \b
    fleetmeter up --upstream http://127.0.0.1:8080
    """

    settings = replace(
        settings,
        proxy=replace(settings.proxy, host=host or settings.proxy.host, port=proxy_port or settings.proxy.port),
        api=replace(settings.api, host=host or settings.api.host, port=api_port or settings.api.port),
    )
    settings, config = with_upstreams(settings, upstream_urls, slots), given_options().get("config")
    options = [*(f"--upstream={url}" for url in upstream_urls), *([f"--slots={slots}"] if slots else [])]
    with (
        stop_on_signals() as stop,
        supervised(settings, config=config, proxy_options=options) as services,
        reload_on_hangup(services.reload),
    ):
        proxy = f"{services.proxy}/v1" if services.proxy else "none: give --upstream URL to meter a model server"
        click.echo("".join(services.server_lines), nl=False)
        click.echo(f"Proxy      {proxy}\nDashboard  {services.api}\nData       {settings.data_dir}")
        if settings.kafka.servers:
            click.echo(f"Kafka      {settings.kafka.servers}, topic {settings.kafka.topic}")
        click.echo("Ready. Ctrl-C stops it, and loses nothing.")
        stop.wait()
