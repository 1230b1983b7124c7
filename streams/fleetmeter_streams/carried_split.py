"""Takes the stored split of GPU time along when files of calls are restated, which is far quicker than a new split.

Shares depend on which calls have the same tenant, but on no tenant's name and on no price.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_warehouse.gpu.stored import Stretch, costed_days
from fleetmeter_warehouse.kinds import gpu_split
from fleetmeter_warehouse.ledger import DataFile, Snapshot, by_day
from fleetmeter_warehouse.ledger.files import new_name

# Each tenant that a file's calls had, with each one that those calls have now.
TenantPairs = set[tuple[str, str]]


@dataclass(frozen=True)
class Carry:
    """A file of the split that is true of the new files of calls too, once its tenants have their new names."""

    stored: DataFile
    digest: str
    renames: tuple[tuple[str, str], ...]

    def write(self, snapshot: Snapshot) -> DataFile:
        name = new_name(compacted=True, note=self.digest)
        if not self.renames:
            return snapshot.store.copy(self.stored, name)
        rows = snapshot.store.read(self.stored)
        old, new = map(pa.array, zip(*self.renames, strict=True))
        tenants = pc.coalesce(new.take(pc.index_in(rows["tenant"], old)), rows["tenant"])
        rows = rows.drop_columns("tenant").append_column("tenant", tenants)
        return snapshot.store.write_file(gpu_split.KIND, self.stored.day, name, rows)


def carries(
    snapshot: Snapshot, successors: Mapping[DataFile, DataFile], pairs_in: Callable[[DataFile], TenantPairs]
) -> Iterator[Carry]:
    """`successors` have the same calls as the files that they replace. What is not carried is split again."""
    stored = by_day(snapshot.files("gpu_split"))
    for day in costed_days(snapshot):
        if day.day not in stored or successors.keys().isdisjoint(day.files):
            continue
        for stretch in [day] if day.file_among(stored[day.day]) else day.hours():
            file = stretch.file_among(stored[day.day])
            if file and not successors.keys().isdisjoint(stretch.files):
                yield from _carry(file, stretch, successors, set().union(*map(pairs_in, stretch.files)))


def _carry(
    file: DataFile, stretch: Stretch, successors: Mapping[DataFile, DataFile], pairs: TenantPairs
) -> Iterator[Carry]:
    """None if a tenant's calls were parted, or joined with another's."""
    if len(pairs) == len({old for old, _ in pairs}) == len({new for _, new in pairs}):
        after = replace(stretch, files=[successors.get(calls, calls) for calls in stretch.files])
        yield Carry(file, after.digest, tuple(sorted((old, new) for old, new in pairs if old != new)))
