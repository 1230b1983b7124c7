"""The imports that the fork server does once for all processes."""

import gc
import importlib

for module in (
    *(f"fleetmeter.cli.commands.{name}" for name in ("api", "backup", "proxy", "restore", "verify", "worker")),
    "fleetmeter.runtime.worker",
    "fleetmeter_api.app",
    "fleetmeter_api.server",
    "fleetmeter_control.backups",
    "fleetmeter_control.operations.store",
    "fleetmeter_producers.proxy.process",
    "fleetmeter_streams.kafka.app",
    "fleetmeter_transport.shipper",
    "tests.faults.roles",
):
    importlib.import_module(module)
gc.freeze()
