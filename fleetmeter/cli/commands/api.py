lazy import logging

import click
lazy from msgspec.structs import replace

from fleetmeter.cli.options import PORT, given_options, with_settings
lazy from fleetmeter.config import load_settings
lazy from fleetmeter.ledgers import refresh_catalog
lazy from fleetmeter.runtime.reloads import Reloads
lazy from fleetmeter.runtime.signals import stop_on_signals
lazy from fleetmeter_api import auth
lazy from fleetmeter_api.app import create_app
lazy from fleetmeter_api.server import listen, serve
lazy from fleetmeter_core.coordination import url_at
lazy from fleetmeter_core.settings import Settings
lazy from fleetmeter_transport.shipper import shipping
lazy from fleetmeter_transport.tls import certificate_of
lazy from fleetmeter_warehouse.memory import exempt_from_collections


@click.command("api")
@click.option("--host", help="The address to listen on. Beyond loopback it needs keys.  [default: 127.0.0.1]")
@click.option("--port", type=PORT, help="The port to listen on.  [default: 8401]")
@with_settings
def command(settings: Settings, host: str | None, port: int | None) -> None:
    """Serve the API and the dashboard.

    \b
    fleetmeter api --kafka kafka-1:9092 --port 8401
    """

    def with_options(read: Settings) -> Settings:
        return replace(read, api=replace(read.api, host=host or read.api.host, port=port or read.api.port))

    def apply(new: Settings) -> list[str]:
        if certificate and (renewed := certificate_of(new.api)):
            certificate.renew(renewed)
        app.state.settings = replace(app.state.settings, ingest=new.ingest, upstream=new.upstream)
        return []

    def on_ready() -> None:
        reloads.start(apply)
        exempt_from_collections()
        click.echo(f"The API and the dashboard are at {url_at(api.host, api.port, api.scheme)}")

    logging.basicConfig(format="%(message)s")
    settings, given = with_options(settings), given_options()
    api, certificate = settings.api, certificate_of(settings.api)
    app = create_app(settings)
    auth.check_listening(api.host, app.state.ledger)
    refresh_catalog(app.state.ledger)
    with (
        Reloads("api", settings, lambda: with_options(load_settings(**given))) as reloads,
        listen(api.host, api.port) as listener,
        stop_on_signals(reloads.ask) as stop,
        shipping(settings) as app.state.shipper,
    ):
        serve(app, listener, stop, on_ready, certificate.context if certificate else None)
