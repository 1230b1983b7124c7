"""How operations write: straight to the ledger, through the same step as any event, with or without a worker."""

import logging
import re
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self
lazy import asyncio

import msgspec

from fleetmeter_control.caller import Caller
from fleetmeter_control.operation import converted
from fleetmeter_control.operations.publish_policy import put_in_force
from fleetmeter_core.errors import Conflict, FleetmeterError
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import encode_lines, type_name
from fleetmeter_core.events.finance import Billing, NodeCost, ServerGpus
from fleetmeter_core.history import replaced_by
from fleetmeter_core.records import CONTROL_KEY, Record
from fleetmeter_core.settings import Settings
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_streams.step import Reject, Result, Sender, Step
from fleetmeter_warehouse.ledger import Ledger, NoLedger, Snapshot
from fleetmeter_warehouse.ledger.billing import first_billing
from fleetmeter_warehouse.ledger.home import is_copy
lazy from fleetmeter_transport.kafka import Topic, check_reachable
lazy from fleetmeter_transport.shipper import publish
lazy from fleetmeter_transport.spool import SpoolWriter

# A UUID of version 4, which a control event has unless its id means something.
_RANDOM_ID = re.compile(r"[0-9a-f]{12}4[0-9a-f]{19}")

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
        ledger: Ledger | None = None,
        caller: Caller | None = None,
    ) -> None:
        """The API gives its open `ledger`, and the `caller` whose request this is."""
        self.settings, self.dry_run, self.caller = settings, dry_run, caller
        # A long operation tells this what it is doing, and what share of that is done.
        self.progress: Callable[[str, float], None] = lambda doing, share: None
        self._actor, self._reason = actor, reason
        self._open_step = partial(Step, settings, dry_run=dry_run, any_billing=any_billing, ledger=ledger)
        self._step: Step | None = None
        self._numbered = Counter[type]()
        self._unpublished: list[ControlEvent] = []
        self._kafka_state: Literal["unknown", "up", "down"] = "unknown"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if self.dry_run or self._step is None:
            return
        if failure is None:
            self._step.settle(split=_split_sources(self.snapshot) != self._sources_at_first)
        # Also when nothing was stored, since an earlier run may have been killed between its commit and this.
        put_in_force(self.settings, self.snapshot)
        # Last, so that a revocation does not wait for a Kafka that is down. The API ships its spool by itself.
        if self._unpublished and self._publishes:
            (self._spool if self.caller else self._publish)([Record(CONTROL_KEY, encode_lines(self._unpublished))])

    @property
    def step(self) -> Step:
        """Opened at its first use, so that a request that is refused before then begins no ledger."""
        if self._step is None:
            self._step = self._open_step()
            self._sources_at_first = _split_sources(self.snapshot)
        return self._step

    @property
    def ledger(self) -> Ledger:
        return self.step.ledger

    @property
    def billing(self) -> Billing:
        """Asking begins no ledger."""
        try:
            return (
                (self.ledger if self.caller or self._step else Ledger(self.settings, create=False)).snapshot().billing
            )
        except NoLedger:
            return first_billing(self.settings)

    @property
    def _publishes(self) -> bool:
        """A change that is rehearsed on a copy of the ledger must not reach the real one through the topic."""
        return bool(self.settings.kafka.servers) and not is_copy(self.ledger)

    @property
    def snapshot(self) -> Snapshot:
        return self.ledger.snapshot()

    def mint(self, *purpose: object) -> str:
        """Hexadecimal digits to name something new by. Each copy of a request gets the same, on any API."""
        return self.caller.digest(*purpose) if self.caller else secrets.token_hex()

    def store_records(self, records: Sequence[Record], sender: Sender) -> Result:
        """Commit events of any kind. Those that cannot be used go to `rejects`."""
        if self._publishes and self._kafka_state == "unknown":
            check_reachable(self.settings.kafka)
            self._kafka_state = "up"
        result = self._run(records, sender)
        if self._publishes and result.stored and not self.dry_run:
            self._publish(list(_without_rejects(records, result.rejects)))
        return result

    def store_changes(self, events: Sequence[ControlEvent]) -> Result:
        """Store all of the events, after every stored one and with this actor and reason. Or store none, and raise.

        If an earlier copy of the caller's request stored them, nothing is stored, and the result is empty.
        """
        signed = list(map(self._signed, events))
        if self._is_repeat(signed):
            return Result()
        # Whoever asked is told of a reject, so it is not kept.
        sender = replace(Sender.named("command"), is_known=lambda reject: True)
        record = Record(CONTROL_KEY, encode_lines(signed))
        trial = self.step.preview([record.lines], sender)
        result = trial if trial.rejects else self._run([record], sender)
        # Another API may have stored a copy of the request just now.
        if result.rejects and not self._is_repeat(signed):
            raise Conflict(f"The ledger cannot take this: {result.rejects[0].reason}.")
        self._unpublished += [] if trial.rejects else result.controls
        return Result() if result.rejects else result

    def store_if_different(self, event: ControlEvent) -> bool:
        """Return False, and store nothing, if the books already say what the event does."""
        standing = replaced_by(event, self.snapshot.controls(type(event)))
        return (standing is None or standing.decision != event.decision) and self.store_changes([event]).stored > 0

    def _signed(self, event: ControlEvent) -> ControlEvent:
        """In place of a random id it gets one that each copy of the request comes to, so the ledger takes only one."""
        kind, id_ = type(event), event.id
        if self.caller and self.caller.idempotency_key and _RANDOM_ID.fullmatch(id_):
            self._numbered[kind] += 1
            id_ = self.caller.digest(type_name(kind), self._numbered[kind])[:32]
        return msgspec.structs.replace(event, id=id_, actor=self._actor, reason=self._reason)

    def _is_repeat(self, events: Sequence[ControlEvent]) -> bool:
        stored = self.snapshot.controls(type(events[0])) if self.caller and events else ()
        return any(event.id == events[0].id for event in stored)

    def _run(self, records: Sequence[Record], sender: Sender) -> Result:
        run = self.step.preview if self.dry_run else self.step.store
        return run([record.lines for record in records], replace(sender, actor=self._actor))

    def _publish(self, records: Sequence[Record]) -> None:
        if self._kafka_state != "down":
            try:
                _publish(self.settings.kafka, records)
                return
            except FleetmeterError as error:
                log.warning("%s This is in force, and waits in the spool until Kafka is back.", error)
                self._kafka_state = "down"
        self._spool(records)

    def _spool(self, records: Sequence[Record]) -> None:
        with SpoolWriter(self.settings.spool_dir, node=self.settings.node) as spool:
            for record in records:
                spool.append(*record)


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
