from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import with_settings

if TYPE_CHECKING:
    from fleetmeter_core.settings import Settings


@click.command()
@click.option("--upstream", "urls", metavar="URL", multiple=True, help="A model server, in place of the settings' own.")
@click.option("--host", help="The address to listen on. Any but loopback needs keys.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65_535), metavar="PORT", help="The port to listen on.  [default: 8400]")
@with_settings
def command(settings: "Settings", urls: tuple[str, ...], host: str | None, port: int | None) -> None:
    """Run a node's proxy, which relays and meters calls. With Kafka it also ships their events.

    \b
    fleetmeter proxy --upstream http://127.0.0.1:8080 --kafka 10.0.0.5:9092
    """
    import logging

    from msgspec.structs import replace

    from fleetmeter_core.errors import FleetmeterError
    from fleetmeter_core.settings.proxy import upstreams_at
    from fleetmeter_producers.proxy.process import run_proxy

    listening = replace(
        settings.proxy, host=host or settings.proxy.host, port=settings.proxy.port if port is None else port
    )
    try:
        settings = replace(settings, upstream=upstreams_at(urls) or settings.upstream, proxy=listening)
    except ValueError as error:
        raise FleetmeterError(f"--upstream: {error}.") from error
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger("fleetmeter_producers").setLevel(logging.INFO)
    run_proxy(settings)
