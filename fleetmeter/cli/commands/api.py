import os
from typing import TYPE_CHECKING

import click

from fleetmeter.cli.options import PORT, with_settings

if TYPE_CHECKING:
    from fleetmeter_core.settings import Settings


@click.command("api")
@click.option("--host", help="The address to listen on. Beyond loopback it needs keys.  [default: 127.0.0.1]")
@click.option("--port", type=PORT, help="The port to listen on.  [default: 8401]")
@with_settings
def command(settings: "Settings", host: str | None, port: int | None) -> None:
    """Serve the API and the dashboard.

    \b
    fleetmeter api --kafka kafka-1:9092 --port 8401
    """
    # Arrow's own allocator keeps a heap for each report's thread, and faults pages in anew: twice the CPU a report.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

    import logging

    from msgspec.structs import replace

    from fleetmeter.ledgers import refresh_catalog
    from fleetmeter.runtime.signals import stop_on_signals
    from fleetmeter_api import auth
    from fleetmeter_api.app import create_app
    from fleetmeter_api.server import listen, serve
    from fleetmeter_core.coordination import url_at
    from fleetmeter_transport.shipper import shipping

    logging.basicConfig(format="%(message)s")
    host, port = host or settings.api.host, port or settings.api.port
    settings = replace(settings, api=replace(settings.api, host=host, port=port))
    app = create_app(settings)
    auth.check_listening(host, app.state.ledger)
    refresh_catalog(app.state.ledger)
    with listen(host, port) as listener, stop_on_signals() as stop, shipping(settings):
        serve(app, listener, stop, lambda: click.echo(f"The API and the dashboard are at {url_at(host, port)}"))
