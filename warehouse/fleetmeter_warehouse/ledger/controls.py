"""The control events in the ledger, and the rows that store them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.errors import FleetmeterError
from fleetmeter_core.events.control import UNORDERED, ControlEvent
from fleetmeter_core.events.fields import type_name
from fleetmeter_core.events.finance import Billing, ClosedMonth, Closing
from fleetmeter_core.events.prices import ExchangeRate, Price
from fleetmeter_core.history import Subject, replaced_by
from fleetmeter_core.price_book import REPORTED_CURRENCY, PriceBook
from fleetmeter_warehouse.kinds import control
from fleetmeter_warehouse.ledger.files import DataFile, FileStore


class Controls:
    """All control events in a set of files. Snapshots with the same control files share one."""

    def __init__(self, store: FileStore, files: frozenset[DataFile], earlier: Controls | None = None) -> None:
        """What `earlier` has read and decoded of these files is not done again."""
        self.files = files
        known = earlier._parts if earlier else {}
        self._parts: dict[DataFile, _ControlFile] = {
            file: known.get(file) or _ControlFile(store, file) for file in files
        }
        self._by_type: dict[type, list[Any]] = {}

    def of_type[Control: ControlEvent](self, control_type: type[Control]) -> list[Control]:
        """In order. A type is decoded only when it is asked for."""
        if control_type not in self._by_type:
            events = self._decoded(control_type)
            self._by_type.setdefault(control_type, sorted(events, key=lambda event: event.order))
        return self._by_type[control_type]

    def closing(self, closed: ClosedMonth) -> Closing:
        """With its lines. It is not kept, since a year of them can take a gigabyte."""
        return self._decoded(Closing, closed.id)[0]

    @cached_property
    def price_book(self) -> PriceBook:
        currency = billings[-1].currency if (billings := self.of_type(Billing)) else REPORTED_CURRENCY
        return PriceBook(self.of_type(Price), self.of_type(ExchangeRate), currency)

    @cached_property
    def last_set_at(self) -> datetime:
        return max((part.last_set_at for part in self._parts.values()), default=UNORDERED)

    def _decoded[Control: ControlEvent](self, control_type: type[Control], id_: str | None = None) -> list[Control]:
        parts = self._parts.values()
        found = (part.of_type(control_type) if id_ is None else part.decoded(control_type, id_) for part in parts)
        return [event for events in found for event in events]


class _ControlFile:
    def __init__(self, store: FileStore, file: DataFile) -> None:
        self._store, self._file = store, file
        self._by_type: dict[type, list[Any]] = {}

    def of_type[Control: ControlEvent](self, control_type: type[Control]) -> list[Control]:
        if control_type not in self._by_type:
            self._by_type[control_type] = self.decoded(control_type)
        return self._by_type[control_type]

    @cached_property
    def last_set_at(self) -> datetime:
        return pc.max(self._rows["set_at"]).as_py() or UNORDERED

    def decoded[Control: ControlEvent](self, control_type: type[Control], id_: str | None = None) -> list[Control]:
        if (name := type_name(control_type)) not in self._type_names:
            return []
        decode = msgspec.json.Decoder(control_type).decode
        wanted = pc.equal(self._rows["type"], name)
        wanted = wanted if id_ is None else pc.and_(wanted, pc.equal(self._rows["id"], id_))
        try:
            return list(map(decode, self._rows["body"].filter(wanted).cast(pa.binary()).to_pylist()))
        except msgspec.ValidationError as error:
            raise FleetmeterError(f"A newer Fleetmeter wrote a {name}: {error}. Upgrade this one.") from None

    @cached_property
    def _rows(self) -> pa.Table:
        return self._store.read(self._file, ["type", "id", "set_at", "body"])

    @cached_property
    def _type_names(self) -> set[str]:
        return set(self._rows["type"].unique().to_pylist())


def control_rows(events: Sequence[ControlEvent], stored: Iterable[ControlEvent]) -> pa.Table:
    """Rows for new events, each with the value that it replaces among these and the stored ones."""
    by_subject: dict[tuple[type, Subject], list[ControlEvent]] = defaultdict(list)
    for event in (*stored, *events):
        by_subject[type(event), event.subject].append(event)
    rows = []
    for event in events:
        earlier = [other for other in by_subject[type(event), event.subject] if other.order < event.order]
        before = replaced_by(event, earlier)
        subject = zip(event.subject_fields, event.subject, strict=True)
        rows.append(
            {
                "type": type_name(type(event)),
                "id": event.id,
                "set_at": event.set_at,
                "body": msgspec.json.encode(event).decode(),
                "made_at": event.when,
                "actor": event.actor,
                "reason": event.reason,
                "subject": " ".join(f"{name}={value}" for name, value in subject if value is not None) or None,
                "before": before and _value_json(before),
                "after": _value_json(event),
            }
        )
    return pa.Table.from_pylist(rows, control.KIND.schema)


def _value_json(event: ControlEvent) -> str:
    """What the event sets. A field that it need not give, and leaves empty, is left out."""
    hidden = {*event.subject_fields, *event.unaudited_fields}
    required = {field.name for field in msgspec.structs.fields(event) if field.required}
    decided = ((name, value) for name, value in event.decision.items() if name not in hidden)
    return msgspec.json.encode(
        {name: value for name, value in decided if name in required or value not in (None, ())}
    ).decode()
