"""What runs inside the fault run's processes: a command, on a machine whose clock and disk can go wrong."""

import ctypes
import gc
import os
import resource
import signal
import sys
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple


class Machine(NamedTuple):
    clock_offset_s: float = 0
    disk_is_full: bool = False


machine = Machine()


def run(arguments, folder, first_machine, news, output):
    """`news` brings each later state of the machine, and closes if the run itself dies."""
    os.setsid()
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith("FLEETMETER_")]:
        del os.environ[name]
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)
    _bend_clock()
    _become(first_machine)
    threading.Thread(target=_follow, args=(news,), daemon=True).start()
    if arguments[0] in ("worker", "compactor"):
        _sabotage_commits(arguments[0])
    {"shipper": _shipper, "compactor": _compactor}.get(arguments[0], _command)(arguments)


def _follow(news):
    try:
        while True:
            _become(news.recv())
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def _become(new):
    global machine
    machine = new
    # With no file allowed a byte, the kernel fails every write, also those of Arrow and DuckDB.
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0 if new.disk_is_full else most, most))


def _bend_clock():
    """Every way in which Python tells the time. Native libraries and the times of files keep the true one."""
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + int(machine.clock_offset_s * 1e9)
    time.time = lambda: time.time_ns() / 1e9
    # A built-in type takes no assignment, and msgspec would refuse a subclass in its place.
    [attributes] = gc.get_referents(datetime.__dict__)
    attributes["now"] = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime))


def _sabotage_commits(role):
    """Make the next commit go wrong whenever the run leaves an order, a file named ROLE.ACTION-MOMENT.order."""
    from fleetmeter_warehouse.ledger import Ledger

    commit = Ledger.append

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

    Ledger.append = sabotaged


def _command(arguments):
    from fleetmeter.cli import main

    main(arguments, prog_name="fleetmeter")


def _shipper(arguments):
    """What every proxy runs inside itself, on its own."""
    from fleetmeter.config import load_settings
    from fleetmeter.runtime.signals import stop_on_signals
    from fleetmeter_transport.shipper import shipping

    with stop_on_signals() as stop, shipping(load_settings()):
        print("Shipping")
        stop.wait()


def _compactor(arguments):
    """What every worker runs inside itself, on its own and so eager that it always races them."""
    from fleetmeter.config import load_settings
    from fleetmeter_core.errors import FleetmeterError
    from fleetmeter_streams import maintenance
    from fleetmeter_streams.step import Step

    maintenance.LOOSE_FILES_MAX = 2
    try:
        step = Step(load_settings())
        print("Compacting")
        while True:
            step.tend()
            time.sleep(2)
    except (FleetmeterError, OSError) as error:
        sys.exit(f"Error: {error}")
