"""How commands write: straight to the ledger, so that events can be queried at once, with or without a worker."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from fleetmeter_control.operations.publish_policy import put_in_force
from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.traffic import encode_lines
from fleetmeter_core.records import CONTROL_KEY, Record
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.commit import Locate
from fleetmeter_streams.step import Reject, Result, Step

_COMMAND_ORIGIN = "command"

log = logging.getLogger(__name__)


class Writer:
    """With Kafka it also publishes what it stores, so that the topic holds every event. Workers count each once."""

    def __init__(self, settings: Settings) -> None:
        self._kafka = settings.kafka if settings.kafka.servers else None
        if self._kafka:
            # Kafka's client is slow to import, and most commands run without it.
            from fleetmeter_transport.kafka import check_reachable

            check_reachable(self._kafka)
        self.step = Step(settings)
        self._settings = settings
        self._stored_any = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is None:
            self.step.settle()
        if self._stored_any:
            put_in_force(self._settings, self.step.ledger.snapshot())

    def store(
        self, records: Sequence[Record], origin: str | Locate, *, dry_run: bool = False, **options: Any
    ) -> Result:
        """Commit the records. The options are those of `Step.store`."""
        result = self.step.store([record.lines for record in records], origin, dry_run=dry_run, **options)
        if dry_run or not result.stored:
            return result
        self._stored_any = True
        if self._kafka:
            try:
                _publish(self._kafka, _without_rejects(records, result.rejects))
            except FleetmeterError as error:
                log.warning("%s The events are in the ledger, but not in the topic.", error)
                self._kafka = None
        return result

    def store_events(self, events: Sequence[ControlEvent]) -> Result:
        """Store all of the events, or none and raise FleetmeterError."""
        record = Record(CONTROL_KEY, encode_lines(events))
        trial = self.store([record], _COMMAND_ORIGIN, dry_run=True)
        result = trial if trial.rejects else self.store([record], _COMMAND_ORIGIN)
        if result.rejects:
            raise FleetmeterError(f"The ledger cannot take this: {result.rejects[0].reason}.")
        return result


def _publish(settings: KafkaSettings, records: Iterable[Record]) -> None:
    import asyncio

    from fleetmeter_transport.kafka import Topic
    from fleetmeter_transport.shipper import publish

    async def send() -> None:
        async with Topic(settings) as topic:
            await publish(topic, records)

    asyncio.run(send())


def _without_rejects(records: Sequence[Record], rejects: Sequence[Reject]) -> Iterator[Record]:
    """A worker would set a rejected line aside a second time."""
    rejected_lines = defaultdict(set)
    for reject in rejects:
        rejected_lines[reject.record].add(reject.line)
    for index, record in enumerate(records):
        if index in rejected_lines:
            lines = enumerate(record.lines.split(b"\n"), start=1)
            yield Record(record.key, b"\n".join(line for number, line in lines if number not in rejected_lines[index]))
        else:
            yield record
