"""The worker's process, embedded or on Kafka."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import click

from fleetmeter.runtime.signals import stop_on_signals
from fleetmeter_control.presence import Beacon, Seat
from fleetmeter_core.settings import Settings
from fleetmeter_streams import embedded
from fleetmeter_streams.step import Step
from fleetmeter_transport.spool import spool_partitions
from fleetmeter_warehouse.memory import exempt_from_collections
from fleetmeter_warehouse.shared_state import SharedState
lazy from fleetmeter_streams.kafka.app import run_on_kafka
lazy from fleetmeter_transport.kafka import check_reachable
lazy from fleetmeter_transport.shipper import ship_all, shipping


def work_embedded(settings: Settings, *, drain: bool) -> None:
    step, logs = Step(settings), functools.partial(spool_partitions, settings.spool_dir)
    if drain:
        embedded.drain(step, logs)
        return
    with stop_on_signals() as stop, _beacon(settings, step):
        click.echo(f"Worker reading {settings.spool_dir}")
        embedded.run_embedded(step, logs, stop)


def work_on_kafka(settings: Settings, *, drain: bool, accept_loss: bool) -> None:
    """It also ships any spool in its own data folder, such as one left from running embedded."""

    check_reachable(settings.kafka)
    step, shipped = Step(settings), threading.Event()
    if drain:
        ship_all(settings)
        with stop_on_signals() as stop:
            run_on_kafka(step, settings.kafka, stop, drain=True, accept_loss=accept_loss)
        return

    def ship_until_stopped() -> None:
        # The reader stops after the shipper, so that it still stores the last calls.
        try:
            with shipping(settings) as beacon.shipper:
                stop.wait()
        finally:
            shipped.set()

    with stop_on_signals() as stop, _beacon(settings, step) as beacon, ThreadPoolExecutor() as threads:
        shipper = threads.submit(ship_until_stopped)
        click.echo(f"Worker reading {settings.kafka.topic} at {settings.kafka.servers}")
        try:
            run_on_kafka(step, settings.kafka, shipped)
        finally:
            stop.set()
        shipper.result()


@contextlib.contextmanager
def _beacon(settings: Settings, step: Step) -> Iterator[Beacon]:
    with Seat(settings, "worker") as seat, Beacon(SharedState(step.ledger.storage), seat, step.pulse) as beacon:
        exempt_from_collections()
        yield beacon
