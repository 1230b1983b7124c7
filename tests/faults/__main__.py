"""The seeded fault run: python -m tests.faults --kafka --faults 1000 --seed 1"""

import shutil
import tempfile
from pathlib import Path

import click

from tests.faults.run import fault_run


@click.command()
@click.option("--kafka", is_flag=True, help="Go through three real brokers. Without it the workers read the spool.")
@click.option("--calls", "call_count", default=100_000, show_default=True)
@click.option("--faults", "fault_count", default=1000, show_default=True, help="With 0, one of each kind.")
@click.option("--only", multiple=True, metavar="KIND", help="Leave out the other kinds of fault.")
@click.option("--seed", default=1, show_default=True, help="Decides the calls and the faults, but not their timing.")
def main(**options):
    """Send calls through faults, and fail if one is lost or doubled, or if a budget is passed by more than one."""
    folder = Path(tempfile.mkdtemp(prefix="fleetmeter-faults-"))
    click.echo(f"A run that fails leaves its files in {folder}")
    click.echo(fault_run(folder, log=click.echo, **options))
    shutil.rmtree(folder)


main()
