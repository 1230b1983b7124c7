"""The fault run's own processes: python -m tests.faults.roles ROLE, in a folder with a fleetmeter.toml."""

import os
import signal
import sys
import time
from pathlib import Path


def sabotage_commits(role):
    """Make the next commit go wrong whenever the run leaves an order, a file named ROLE.ACTION-MOMENT.order."""
    from deltalake import DeltaTable

    commit = DeltaTable.create_write_transaction

    def obey(moment):
        for order in Path().glob(f"{role}.*-{moment}.order"):
            order.unlink(missing_ok=True)
            if ".die-" in order.name:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("the fault run failed this commit")

    def sabotaged(*arguments, **options):
        obey("before")
        commit(*arguments, **options)
        obey("after")

    DeltaTable.create_write_transaction = sabotaged


def worker():
    from fleetmeter.cli import main

    sabotage_commits("worker")
    main(["worker"])


def shipper():
    """What every proxy runs inside itself, on its own."""
    from fleetmeter.config import load_settings
    from fleetmeter.runtime.signals import stop_on_signals
    from fleetmeter_transport.shipper import shipping

    with stop_on_signals() as stop, shipping(load_settings()):
        print("Shipping")
        stop.wait()


def compactor():
    """What every worker runs inside itself, on its own and so eager that it always races them."""
    from fleetmeter.config import load_settings
    from fleetmeter_streams import maintenance
    from fleetmeter_streams.step import Step

    sabotage_commits("compactor")
    maintenance.LOOSE_FILES_MAX = 2
    step = Step(load_settings())
    print("Compacting")
    while True:
        step.tend()
        time.sleep(1)


if __name__ == "__main__":
    {"worker": worker, "shipper": shipper, "compactor": compactor}[sys.argv[1]]()
