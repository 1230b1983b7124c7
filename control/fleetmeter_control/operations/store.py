"""How operations write: straight to the ledger, through the same step as any event, with or without a worker."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self
lazy import asyncio

import msgspec

from fleetmeter_control.operation import converted
from fleetmeter_control.operations.publish_policy import put_in_force
from fleetmeter_core.errors import Conflict, FleetmeterError
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import encode_lines
from fleetmeter_core.events.finance import NodeCost, ServerGpus
from fleetmeter_core.history import replaced_by
from fleetmeter_core.records import CONTROL_KEY, Record
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.step import Reject, Result, Sender, Step
from fleetmeter_warehouse.ledger import Snapshot
lazy from fleetmeter_transport.kafka import Topic, check_reachable
lazy from fleetmeter_transport.shipper import publish

log = logging.getLogger(__name__)


class LedgerWriter:
    """One actor's access to the books. When its block ends, what it stored can be queried and is in force.

    With Kafka it also publishes what it stores, so that the topic holds every event. Workers count each once.
    """

    def __init__(
        self,
        settings: Settings,
        actor: str,
        reason: str | None = None,
        *,
        dry_run: bool = False,
        any_billing: bool = False,
    ) -> None:
        self._kafka = settings.kafka if settings.kafka.servers else None
        if self._kafka:
            check_reachable(self._kafka)
        self.dry_run = dry_run
        self._step = Step(settings, dry_run=dry_run, any_billing=any_billing)
        self.ledger = self._step.ledger
        self._sources_at_first = _split_sources(self.snapshot)
        self.settings, self._actor, self._reason = settings, actor, reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if self.dry_run:
            return
        if failure is None:
            self._step.settle(split=_split_sources(self.snapshot) != self._sources_at_first)
        # Also when nothing was stored, since an earlier run may have been killed between its commit and this.
        put_in_force(self.settings, self.snapshot)

    @property
    def snapshot(self) -> Snapshot:
        return self.ledger.snapshot()

    def store_records(self, records: Sequence[Record], sender: Sender) -> Result:
        """Commit events of any kind. Those that cannot be used go to `rejects`."""
        result = self._run(records, sender)
        self._publish(result, _without_rejects(records, result.rejects))
        return result

    def store_changes(self, events: Sequence[ControlEvent]) -> Result:
        """Store all of the events, after every stored one and with this actor and reason. Or store none, and raise."""
        signed = [msgspec.structs.replace(event, actor=self._actor, reason=self._reason) for event in events]
        record, sender = Record(CONTROL_KEY, encode_lines(signed)), Sender.named("command")
        trial = self._step.preview([record.lines], sender)
        result = trial if trial.rejects else self._run([record], sender)
        if result.rejects:
            raise Conflict(f"The ledger cannot take this: {result.rejects[0].reason}.")
        self._publish(result, [Record(CONTROL_KEY, encode_lines(result.controls))])
        return result

    def store_if_different(self, event: ControlEvent) -> bool:
        """Return False, and store nothing, if the books already say what the event does."""
        standing = replaced_by(event, self.snapshot.controls(type(event)))
        if different := standing is None or standing.decision != event.decision:
            self.store_changes([event])
        return different

    def _run(self, records: Sequence[Record], sender: Sender) -> Result:
        run = self._step.preview if self.dry_run else self._step.store
        return run([record.lines for record in records], replace(sender, actor=self._actor))

    def _publish(self, result: Result, records: Iterable[Record]) -> None:
        if self._kafka and result.stored and not self.dry_run:
            try:
                _publish(self._kafka, records)
            except FleetmeterError as error:
                log.warning("%s The events are in the ledger, but not in the topic.", error)
                self._kafka = None


def checked[Control: ControlEvent](event_type: type[Control], **fields: Any) -> Control:
    """An event from a person's values. Raises BadParameter, with the field's name where one is at fault."""
    return converted(fields, event_type)


def _split_sources(snapshot: Snapshot) -> object:
    """A change that leaves these alone, such as a new key, does not wait for GPU time to be split."""
    return snapshot.files("call"), snapshot.controls(NodeCost), snapshot.controls(ServerGpus)


def _publish(settings: KafkaSettings, records: Iterable[Record]) -> None:

    async def send() -> None:
        async with Topic(settings) as topic:
            await publish(topic, records)

    asyncio.run(send())


def _without_rejects(records: Sequence[Record], rejects: Sequence[Reject]) -> Iterator[Record]:
    """A worker would set a rejected line aside a second time."""
    rejected_lines = defaultdict(set)
    for reject in (reject for reject in rejects if not reject.partial):
        rejected_lines[reject.record].add(reject.line)
    for index, record in enumerate(records):
        if index in rejected_lines:
            lines = enumerate(record.lines.split(b"\n"), start=1)
            yield Record(record.key, b"\n".join(line for number, line in lines if number not in rejected_lines[index]))
        else:
            yield record
