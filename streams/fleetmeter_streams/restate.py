"""Stored calls under new rules. A price, a reassignment or a void commits with the files that it changes."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.finance import Billing
from fleetmeter_core.events.imports import Void
from fleetmeter_core.events.prices import ExchangeRate, Price
from fleetmeter_core.events.reassignments import Reassignment, ReassignmentUndone
from fleetmeter_core.price_book import PriceBook
from fleetmeter_core.reassignments import standing
from fleetmeter_core.times import EPOCH
from fleetmeter_streams.carried_split import Carry, TenantPairs, carries
from fleetmeter_streams.deduplicate import is_voided
from fleetmeter_streams.reassign import REASSIGNING_COLUMNS, tenants_restated, with_tenants
from fleetmeter_streams.summaries import rewrite_calls
from fleetmeter_warehouse.columns import differ
from fleetmeter_warehouse.costs import PRICING_COLUMNS, costs
from fleetmeter_warehouse.digests import repr_digest
from fleetmeter_warehouse.kinds import all_kinds
from fleetmeter_warehouse.ledger import DataFile, Snapshot
from fleetmeter_warehouse.summed import is_summed

# A thread for each, with the file in memory.
FILES_AT_ONCE = 2

_RULE_TYPES = (Price, ExchangeRate, Billing, Void, Reassignment, ReassignmentUndone)


class Rules:
    """All in a snapshot that bears on its calls, with the events that are about to join it."""

    def __init__(self, snapshot: Snapshot, arriving: Sequence[ControlEvent] = ()) -> None:
        arriving = [event for event in arriving if isinstance(event, _RULE_TYPES)]

        def both[Control: ControlEvent](kind: type[Control]) -> list[Control]:
            return [*snapshot.controls(kind), *(event for event in arriving if isinstance(event, kind))]

        self._events = snapshot.billing.currency, *(snapshot.controls(kind) for kind in _RULE_TYPES), arriving
        self.book = snapshot.price_book
        self.voided_imports = {void.import_id for void in both(Void)}
        self.stored_moves = standing(snapshot.controls(Reassignment), snapshot.controls(ReassignmentUndone))
        self.moves = standing(both(Reassignment), both(ReassignmentUndone))
        # Control events are never removed, so equal counts mean equal rules.
        self.key = (*(len(snapshot.controls(kind)) for kind in _RULE_TYPES), len(arriving))
        changed = {move.id for move in self.moves} ^ {move.id for move in self.stored_moves}
        self._reach = [move.since or EPOCH for move in both(Reassignment) if move.id in changed]
        self._reach += [EPOCH for event in arriving if isinstance(event, Void)]
        rated = {event.currency for event in arriving if isinstance(event, ExchangeRate)}
        # Otherwise a cost changes only with its call's tenant, or if it is a provider's own figure at a new rate.
        self.changes_tariffs = any(isinstance(event, Price | Billing) for event in arriving) or (
            bool(rated) and any(price.currency in rated for price in snapshot.controls(Price))
        )
        self.changes_rates = bool(rated)
        if self.changes_tariffs or self.changes_rates:
            billing = max(both(Billing), key=lambda event: event.order, default=snapshot.billing)
            self.book = PriceBook(both(Price), both(ExchangeRate), billing.currency)
            self._reach += [event.valid_from for event in arriving if isinstance(event, Price | ExchangeRate)]
            self._reach += [EPOCH] * (billing.currency != snapshot.price_book.currency)

    @cached_property
    def digest(self) -> str:
        """Unlike `key`, this also tells apart the rules of two ledgers, or of a ledger before and after a restore."""
        return repr_digest(self._events)

    def files_in_reach(self, snapshot: Snapshot) -> list[DataFile]:
        """The files of calls that the arriving events could change."""
        return snapshot.files("call", since=min(self._reach)) if self._reach else []


@dataclass
class Restated:
    added: list[DataFile] = field(default_factory=list)
    removed: list[DataFile] = field(default_factory=list)
    repriced_calls: int = 0
    cost_change: Decimal = Decimal(0)
    voided_calls: int = 0
    moved_calls: int = 0


class Restatement:
    """Rewrites files under one set of rules. After a conflict, only the files that it has not seen cost anything."""

    def __init__(self, rules: Rules, *, even_if_unchanged: bool = False) -> None:
        self.rules = rules
        self._even_if_unchanged = even_if_unchanged
        self._moving = rules.moves != rules.stored_moves
        self._by_file: dict[str, Restated] = {}
        self._tenant_pairs: dict[str, TenantPairs] = {}
        self._carried: dict[Carry, DataFile] = {}

    def of(self, snapshot: Snapshot, files: Sequence[DataFile]) -> Restated:
        # A change that would bear on retention's sums is refused before it gets here.
        files = [file for file in files if not is_summed(snapshot, file)]
        unseen = [file for file in files if file.name not in self._by_file]
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            for file, restated in zip(
                unseen, pool.map(lambda file: self._restate(snapshot, file), unseen), strict=True
            ):
                self._by_file[file.name] = restated
        parts = [self._by_file[file.name] for file in files]
        split = self._carry_split(snapshot, parts)
        return Restated(
            [*(file for part in parts for file in part.added), *split.values()],
            [*(file for part in parts for file in part.removed), *split],
            sum(part.repriced_calls for part in parts),
            sum((part.cost_change for part in parts), Decimal(0)),
            sum(part.voided_calls for part in parts),
            sum(part.moved_calls for part in parts),
        )

    def _carry_split(self, snapshot: Snapshot, parts: Sequence[Restated]) -> dict[DataFile, DataFile]:
        """Each file of the split of GPU time that needs no new split, with its successor."""
        # A file of calls comes before its summaries.
        successors = {part.removed[0]: part.added[0] for part in parts if part.added and not part.voided_calls}
        if not successors or self._even_if_unchanged:
            return {}
        due = list(carries(snapshot, successors, partial(self._pairs_in, snapshot)))
        unwritten = [carry for carry in due if carry not in self._carried]
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            self._carried.update(zip(unwritten, pool.map(lambda carry: carry.write(snapshot), unwritten), strict=True))
        return {carry.stored: self._carried[carry] for carry in due}

    def _pairs_in(self, snapshot: Snapshot, file: DataFile) -> TenantPairs:
        if self._moving and file.name not in self._tenant_pairs:
            # It is out of the change's reach, so its calls stay where they are.
            tenants = snapshot.store.read(file, ["tenant"])[0].unique().to_pylist()
            self._tenant_pairs[file.name] = {(tenant, tenant) for tenant in tenants}
        return self._tenant_pairs.get(file.name, set())

    def _restate(self, snapshot: Snapshot, file: DataFile) -> Restated:
        rules, moving = self.rules, self._moving

        def with_columns(calls: pa.Table, names: Iterable[str]) -> pa.Table:
            """Most changes leave most files alone, so each step reads only the columns that it adds."""
            more = snapshot.store.read(file, [name for name in names if name not in calls.column_names])
            return pa.table([*calls.columns, *more.columns], [*calls.column_names, *more.column_names])

        columns = dict.fromkeys(("import_id", "reported_cost", "tenant", *(REASSIGNING_COLUMNS if moving else ())))
        calls = snapshot.store.read(file, list(columns))
        kept = ~is_voided(calls, rules.voided_imports)
        tenants = tenants_restated(calls, rules.stored_moves, rules.moves) if moving else calls["tenant"]
        moved = int((differ(tenants, calls["tenant"]) & kept).sum()) if moving else 0
        if moving:
            pairs = pa.table({"old": calls["tenant"], "new": tenants}).group_by(["old", "new"]).aggregate([])
            self._tenant_pairs[file.name] = {(pair["old"], pair["new"]) for pair in pairs.to_pylist()}
        is_converted = rules.changes_rates and calls["reported_cost"].null_count < len(calls)
        if kept.all() and not (moved or rules.changes_tariffs or is_converted or self._even_if_unchanged):
            return Restated()
        calls = with_columns(calls, (*PRICING_COLUMNS, "cost"))
        new_costs = costs(with_tenants(calls, tenants) if moved else calls, rules.book)
        repriced = int((differ(new_costs, calls["cost"]) & kept).sum())
        if kept.all() and not (repriced or moved or self._even_if_unchanged):
            return Restated()
        cost_change = _total(new_costs.filter(kept)) - _total(calls["cost"])
        calls = snapshot.store.read(file).drop_columns("cost").append_column("cost", new_costs)
        calls = with_tenants(calls, tenants) if moved else calls
        removed, still_true = snapshot.with_summaries(file), []
        if not kept.all():
            calls = calls.filter(kept)
        elif not self._even_if_unchanged:
            changed = {name for name, count in (("tenant", moved), ("cost", repriced)) if count}
            still_true = [it for it in removed[1:] if changed.isdisjoint(all_kinds()[it.kind].schema.names)]
        added = rewrite_calls(snapshot.store, calls, compacted=file.compacted, still_true=still_true)
        return Restated(added, removed, repriced, cost_change, int((~kept).sum()), moved)


def _total(amounts: pa.Array | pa.ChunkedArray) -> Decimal:
    return pc.sum(amounts).as_py() or Decimal(0)
