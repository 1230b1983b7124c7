lazy import logging

import click
lazy from msgspec.structs import replace

from fleetmeter.cli.options import api_url, common_options, given_options
lazy from fleetmeter.cli.remote import RemoteBooks
lazy from fleetmeter.config import load_settings, with_upstreams
lazy from fleetmeter.runtime.agent import run_agent
lazy from fleetmeter.runtime.signals import stop_on_signals
lazy from fleetmeter_core.errors import FleetmeterError
lazy from fleetmeter_producers.wire.charges import name_in


@click.command()
@click.option("--node", metavar="NAME", help="The node, as its calls name it.  [default: this machine's name]")
@click.option("--upstream", "urls", metavar="URL", multiple=True, help="A model server whose metrics to read.")
@common_options
def command(node: str | None, urls: tuple[str, ...]) -> None:
    """Sample a node's GPUs and model servers, where no proxy runs.

    The samples go to the API that --api names, or to Kafka, or else to the worker on this data folder.

    \b
    fleetmeter agent --node gpu-1 --upstream http://127.0.0.1:8000 --api http://10.0.0.5:8401
    """
    logging.basicConfig(format="%(message)s")
    if node is not None and not name_in(node):
        raise click.BadParameter("it must be 1 to 512 printable characters.", param_hint="--node")
    url, settings = api_url(), with_upstreams(load_settings(**given_options()), urls, None)
    settings = replace(settings, node=node or settings.node)
    if not settings.sampler.enabled:
        raise FleetmeterError("The settings turn the sampler off, so the agent has nothing to do.")
    api = RemoteBooks(url) if url else None
    if api:
        # A wrong address or key should stop it now, and not show only in its log.
        api.send("POST", "/v1/events", body=b"")
    with stop_on_signals() as stop:
        click.echo(f"Sampling node {settings.node} for {url or settings.kafka.servers or settings.data_dir}")
        run_agent(settings, stop, (lambda lines: api.send("POST", "/v1/events", body=lines)) if api else None)
