lazy import logging

import click
lazy from msgspec.structs import replace

from fleetmeter.cli.options import given_options, with_settings
lazy from fleetmeter.config import load_settings, with_upstreams
lazy from fleetmeter.runtime.reloads import Reloads
lazy from fleetmeter.runtime.signals import reload_on_hangup
lazy from fleetmeter.runtime.supervisor import SERVER_LINE
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_producers.proxy.process import Reload, run_proxy

slots_option = click.option(
    "--slots",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="How many calls each --upstream runs at once.  [default: by the server]",
)


@click.command()
@click.option("--upstream", "urls", metavar="URL", multiple=True, help="A model server, in place of the settings' own.")
@slots_option
@click.option("--host", help="The address to listen on. Any but loopback needs keys.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65_535), metavar="PORT", help="The port to listen on.  [default: 8400]")
@with_settings
def command(settings: Settings, urls: tuple[str, ...], slots: int | None, host: str | None, port: int | None) -> None:
    """Run a node's proxy, which relays and meters calls. With Kafka it also ships their events.

    \b
    fleetmeter proxy --upstream http://127.0.0.1:8080 --kafka 10.0.0.5:9092
    """

    notes: list[str] = []

    def with_options(read: Settings) -> Settings:
        notes[:] = (
            ["The settings' upstreams are not used, since --upstream is given."] if urls and read.upstream else []
        )
        listening = replace(read.proxy, host=host or read.proxy.host, port=read.proxy.port if port is None else port)
        return with_upstreams(replace(read, proxy=listening), urls, slots)

    def on_ready(url: str, servers: list[str], reload: Reload) -> None:
        reloads.start(lambda new: [*reload(new), *notes])
        for note in notes:
            click.echo(note, err=True)
        click.echo("".join(f"{SERVER_LINE}{server}\n" for server in servers) + f"The proxy is at {url}")

    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("fleetmeter_producers").setLevel(logging.INFO)
    settings, given = with_options(settings), given_options()
    with (
        Reloads("proxy", settings, lambda: with_options(load_settings(**given))) as reloads,
        reload_on_hangup(reloads.ask),
    ):
        run_proxy(settings, on_ready)
