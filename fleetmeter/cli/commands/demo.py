import click

from fleetmeter.cli.options import PORT, common_options
lazy from fleetmeter.runtime.demo import run_demo


@click.command("demo")
@click.option("--exit", "then_exit", is_flag=True, help="Stop after printing usage.")
@click.option("--proxy-port", type=PORT, default=8400, metavar="PORT", help="Any free one if taken.  [default: 8400]")
@click.option("--api-port", type=PORT, default=8401, metavar="PORT", help="Any free one if taken.  [default: 8401]")
@common_options
def command(then_exit: bool, proxy_port: int, api_port: int) -> None:
    """Try Fleetmeter on a simulated fleet, with history since the start of last month.

    It prints usage and serves the dashboard. It works in a temporary folder that it deletes at the end, and takes no
    notice of your settings, data folder or Kafka.

    \b
    fleetmeter demo
    """

    run_demo(then_exit=then_exit, proxy_port=proxy_port, api_port=api_port)
