import asyncio
import contextlib
import logging
import threading
import time

import faust
import mode
from aiokafka.errors import KafkaError

from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.kafka.faust_driver import App
from fleetmeter_streams.kafka.fetched import Fetched
from fleetmeter_streams.kafka.intake import Intake
from fleetmeter_streams.step import Step
from fleetmeter_transport.kafka import KafkaUnavailable, Topic
from fleetmeter_warehouse.ledger.home import consumer_group, is_copy

LOSS_CHECK_INTERVAL_S = 10
# How often to look whether the ledger has reached the end that the worker waits for.
CHECK_INTERVAL_S = 0.1
# A worker that is told to stop first catches up for this long. A longer backlog is safe in Kafka.
CATCH_UP_TIMEOUT_S = 5
LEAVE_TIMEOUT_S = 5
_QUEUED_FETCHES_MAX = 8

log = logging.getLogger(__name__)


def run_on_kafka(
    step: Step, settings: KafkaSettings, stop: threading.Event, *, drain: bool = False, accept_loss: bool = False
) -> None:
    """Read the topic into the ledger until `stop` is set or, with `drain`, until all that it held is stored."""
    # They log each failed attempt with a traceback. The worker names the cause once.
    for library in ("faust", "mode"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    if is_copy(step.ledger):
        log.warning(
            "This ledger is a copy, so it reads the topic by itself and publishes no changes. "
            "If it has replaced its original, run `fleetmeter worker --take-over` once."
        )
    try:
        asyncio.run(_read_topic(step, settings, stop, drain=drain, accept_loss=accept_loss))
        while drain and step.finish():
            pass
    except KafkaError as error:
        raise KafkaUnavailable(f"Cannot read topic {settings.topic} from Kafka: {error}") from error


async def _read_topic(
    step: Step, settings: KafkaSettings, stop: threading.Event, *, drain: bool, accept_loss: bool
) -> None:
    async with Topic(settings) as topic:
        with contextlib.closing(Intake(step, topic, settings, accept_loss=accept_loss)) as intake:
            if accept_loss:
                await intake.check_positions(range(await topic.partition_count()))
            group = consumer_group(step.ledger, settings)
            ends = {partition: span.stop for partition, span in enumerate(await topic.spans())}
            await _Worker(_build_app(group, settings, intake), stop).run(ends if drain else None)


def _build_app(group: str, settings: KafkaSettings, intake: Intake) -> App:
    app = App(
        group,
        settings,
        intake,
        agent_supervisor=mode.CrashingSupervisor,
        stream_buffer_maxsize=_QUEUED_FETCHES_MAX,
        stream_recovery_delay=0,
        stream_wait_empty=False,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
    )

    @app.agent(app.fetches())
    async def meter(fetches: faust.StreamT[Fetched]) -> None:
        async for fetched in fetches:
            await intake.add(fetched)

    return app


class _Worker:
    """Runs the app, and beside it all that goes by the clock."""

    def __init__(self, app: App, stop: threading.Event) -> None:
        self._app = app
        self._intake = app.intake
        self._stop = stop
        self._loss_check_due_at_s = time.monotonic() + LOSS_CHECK_INTERVAL_S

    async def run(self, ends: dict[int, int] | None) -> None:
        starting = asyncio.create_task(self._app.start())
        try:
            while not (self._stop.is_set() or (ends is not None and await self._intake.has_stored(ends))):
                due_in_s = self._intake.commit_due_at_s - time.monotonic() if ends is None else 0
                await asyncio.to_thread(self._stop.wait, max(due_in_s, CHECK_INTERVAL_S))
                await self._tick()
                if starting.done():
                    starting.result()
            await self._catch_up()
            await self._intake.finish()
            await self._check_positions()
        finally:
            # Leaving the group hands the partitions on at once, not after the session has timed out.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._app.stop(), LEAVE_TIMEOUT_S)

    async def _tick(self) -> None:
        await self._app.raise_if_broken()
        await self._intake.commit_if_due()
        if time.monotonic() >= self._loss_check_due_at_s:
            await self._check_positions()

    async def _check_positions(self) -> None:
        if positions := await self._intake.check_positions(self._app.assigned() or ()):
            await self._app.tell_kafka(positions)
        self._loss_check_due_at_s = time.monotonic() + LOSS_CHECK_INTERVAL_S

    async def _catch_up(self) -> None:
        deadline_s = time.monotonic() + CATCH_UP_TIMEOUT_S
        ends = await self._intake.ends() or {}
        if (assigned := self._app.assigned()) is not None:
            ends = {partition: end for partition, end in ends.items() if partition in assigned}
        while not await self._intake.has_stored(ends) and time.monotonic() < deadline_s:
            await asyncio.sleep(CHECK_INTERVAL_S)
            await self._tick()
