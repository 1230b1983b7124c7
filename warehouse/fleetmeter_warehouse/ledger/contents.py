"""What the table holds at one version. The next version shares all that its commit leaves alone."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from fleetmeter_warehouse.ledger.actions import Action, TableMetadata, added_file, path_parts
from fleetmeter_warehouse.ledger.files import DataFile

_age = attrgetter("first_us", "written_at_ms", "name")


@dataclass(frozen=True)
class KindFiles:
    oldest_first: list[DataFile] = field(default_factory=list)
    by_name: dict[str, DataFile] = field(default_factory=dict)

    def changed(self, changes: Mapping[str, DataFile | None]) -> KindFiles:
        """Each name gets its file, or loses it."""
        by_name, added = self.by_name.copy(), list(filter(None, changes.values()))
        gone = {name for name in changes if by_name.pop(name, None)}
        by_name |= {file.name: file for file in added}
        if len(added) > len(by_name) // 8:
            return KindFiles(sorted(by_name.values(), key=_age), by_name)
        files = [file for file in self.oldest_first if file.name not in gone] if gone else self.oldest_first.copy()
        for file in added:
            insort(files, file, key=_age)
        return KindFiles(files, by_name)


NO_FILES = KindFiles()


@dataclass(frozen=True)
class Contents:
    metadata: TableMetadata | None = None
    positions: Mapping[str, int] = field(default_factory=dict)
    kinds: Mapping[str, KindFiles] = field(default_factory=dict)

    def after(self, actions: Iterable[Action], files: Iterable[DataFile | None] = ()) -> Contents:
        """With these files, and then these actions."""
        metadata, positions = self.metadata, dict(self.positions)
        changes = defaultdict[str, dict[str, DataFile | None]](dict)
        for file in filter(None, files):
            changes[file.kind][file.name] = file
        for action in actions:
            if add := action.add:
                if new := added_file(add.path, add.size, add.modification_time, add.stats):
                    changes[new.kind][new.name] = new
            elif action.remove:
                kind, _, name = path_parts(action.remove.path)
                changes[kind][name] = None
            elif action.txn:
                positions[action.txn.app_id] = action.txn.version
            elif action.meta_data:
                metadata = action.meta_data
        changed = {kind: self.kinds.get(kind, NO_FILES).changed(of_kind) for kind, of_kind in changes.items()}
        return Contents(metadata, positions, {**self.kinds, **changed})
