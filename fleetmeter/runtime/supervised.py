"""The `fleetmeter` command as a supervisor's child: it stops when its standard input closes.

The system closes that pipe even if the supervisor is killed, so no child outlives it.
"""

import os
import signal
import sys
import threading

from fleetmeter.cli import main


def _stop_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_supervisor, name="supervisor-watch", daemon=True).start()
    main(prog_name="fleetmeter")
