"""The imports that the fork server does once for all processes."""

import gc
import importlib
import pkgutil

import fleetmeter_api

for module in (
    *(f"fleetmeter.cli.commands.{name}" for name in ("api", "backup", "proxy", "restore", "verify", "worker")),
    "fleetmeter.runtime.worker",
    *(module.name for module in pkgutil.walk_packages(fleetmeter_api.__path__, "fleetmeter_api.")),
    "fleetmeter_control.backups",
    "fleetmeter_control.operations.store",
    "fleetmeter_producers.proxy.process",
    "fleetmeter_streams.kafka.app",
    "fleetmeter_transport.shipper",
    "tests.faults.roles",
):
    importlib.import_module(module)
gc.freeze()
