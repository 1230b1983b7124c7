"""The seeded fault run: python -m tests.faults --kafka --calls 2000000 --faults 100 --seed 1"""

import tempfile
from pathlib import Path

import click

from tests.faults.run import fault_run


@click.command()
@click.option("--kafka", is_flag=True, help="Go through a real broker. Without it the workers read the spool.")
@click.option("--calls", "call_count", default=2_000_000, show_default=True)
@click.option("--faults", "fault_count", default=100, show_default=True)
@click.option(
    "--seed", default=1, show_default=True, help="Decides the calls, the faults, their order and their pauses."
)
def main(**options):
    """Send calls through faults, and fail unless the ledger equals a plain sum of what was sent."""
    with tempfile.TemporaryDirectory(prefix="fleetmeter-faults-") as folder:
        click.echo(fault_run(Path(folder), log=click.echo, **options))


main()
