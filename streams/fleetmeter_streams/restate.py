"""Stored calls under new rules. A price or a void commits together with the files that it changes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.imports import Void
from fleetmeter_core.events.prices import Price
from fleetmeter_core.price_book import PriceBook
from fleetmeter_streams.deduplicate import is_voided
from fleetmeter_streams.price import PRICING_COLUMNS, costs
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.columns import differ
from fleetmeter_warehouse.ledger import DataFile, Snapshot

# A thread for each, with the file in memory.
FILES_AT_ONCE = 2


class Rules:
    """The prices and voids of a snapshot, with those that are about to join them."""

    def __init__(self, snapshot: Snapshot, arriving: Sequence[ControlEvent] = ()) -> None:
        new_prices = [event for event in arriving if isinstance(event, Price)]
        new_voids = [event for event in arriving if isinstance(event, Void)]
        prices, voids = snapshot.controls(Price), snapshot.controls(Void)
        self.book = PriceBook([*prices, *new_prices]) if new_prices else snapshot.price_book
        self.voided_imports = {void.import_id for void in (*voids, *new_voids)}
        # Control events are never removed, so equal counts mean equal rules.
        self.key = (len(prices), len(voids), len(new_prices), len(new_voids))
        self._reach: list[datetime | None] = [None] if new_voids else [price.valid_from for price in new_prices]

    def files_in_reach(self, snapshot: Snapshot) -> list[DataFile]:
        """The files of calls that the arriving events could change."""
        return snapshot.files("call", since=min(filter(None, self._reach), default=None)) if self._reach else []


@dataclass
class Restated:
    added: list[DataFile] = field(default_factory=list)
    removed: list[DataFile] = field(default_factory=list)
    repriced_calls: int = 0
    cost_change: Decimal = Decimal(0)
    voided_calls: int = 0


class Restatement:
    """Rewrites files under one set of rules. After a conflict, only the files that it has not seen cost anything."""

    def __init__(self, rules: Rules, *, even_if_unchanged: bool = False) -> None:
        self.rules = rules
        self._even_if_unchanged = even_if_unchanged
        self._by_file: dict[str, Restated] = {}

    def of(self, snapshot: Snapshot, files: Sequence[DataFile]) -> Restated:
        unseen = [file for file in files if file.name not in self._by_file]
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            for file, restated in zip(
                unseen, pool.map(lambda file: self._restate(snapshot, file), unseen), strict=True
            ):
                self._by_file[file.name] = restated
        parts = [self._by_file[file.name] for file in files]
        return Restated(
            [file for part in parts for file in part.added],
            [file for part in parts for file in part.removed],
            sum(part.repriced_calls for part in parts),
            sum((part.cost_change for part in parts), Decimal(0)),
            sum(part.voided_calls for part in parts),
        )

    def _restate(self, snapshot: Snapshot, file: DataFile) -> Restated:
        calls = snapshot.store.read(file, [*PRICING_COLUMNS, "import_id", "cost"])
        kept = ~is_voided(calls, self.rules.voided_imports)
        new_costs = costs(calls, self.rules.book)
        repriced = differ(new_costs, calls["cost"]) & kept
        if kept.all() and not repriced.any() and not self._even_if_unchanged:
            return Restated()
        cost_change = _total(new_costs.filter(kept)) - _total(calls["cost"])
        calls = snapshot.store.read(file).drop_columns("cost").append_column("cost", new_costs)
        added = rewrite_calls(snapshot.store, calls if kept.all() else calls.filter(kept), compacted=file.compacted)
        return Restated(added, snapshot.with_summaries(file), int(repriced.sum()), cost_change, int((~kept).sum()))


def _total(amounts: pa.Array | pa.ChunkedArray) -> Decimal:
    return pc.sum(amounts).as_py() or Decimal(0)
