"""A checkpoint: the actions that still count at one version, as Parquet. Its files stay in Arrow, being many."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fleetmeter_warehouse.ledger.actions import Action, added_file
from fleetmeter_warehouse.ledger.files import DataFile

# Most files are compacted within a minute. Such a file's own age says well enough when it was replaced, so a checkpoint
# keeps no tombstone for it. It would otherwise hold a quarter of a million.
SHORT_LIFE_MS = 3_600_000

_TEXT, _LONG, _NAMES = pa.string(), pa.int64(), pa.map_(pa.string(), pa.string())
_ADD = pa.struct(
    {
        "path": _TEXT,
        "partitionValues": _NAMES,
        "size": _LONG,
        "modificationTime": _LONG,
        "dataChange": pa.bool_(),
        "stats": _TEXT,
    }
)
_REMOVE = pa.struct({"path": _TEXT, "deletionTimestamp": _LONG, "dataChange": pa.bool_()})
_OTHERS = pa.schema(
    {
        "txn": pa.struct({"appId": _TEXT, "version": _LONG}),
        "protocol": pa.struct({"minReaderVersion": pa.int32(), "minWriterVersion": pa.int32()}),
        "metaData": pa.struct(
            {
                "id": _TEXT,
                "format": pa.struct({"provider": _TEXT, "options": _NAMES}),
                "schemaString": _TEXT,
                "partitionColumns": pa.list_(_TEXT),
                "configuration": _NAMES,
                "createdTime": _LONG,
            }
        ),
    }
)


@dataclass(frozen=True)
class Checkpoint:
    adds: pa.StructArray
    removes: pa.StructArray
    # The positions, the metadata and the protocol.
    others: Sequence[Action]

    @classmethod
    def empty(cls) -> Checkpoint:
        return cls(pa.array([], _ADD), pa.array([], _REMOVE), ())

    @classmethod
    def decode(cls, content: bytes) -> Checkpoint:
        """Raises ValueError unless it is whole."""
        wanted = [*(f"add.{name}" for name in _ADD.names), *(f"remove.{name}" for name in _REMOVE.names)]
        try:
            rows = pq.ParquetFile(pa.BufferReader(content)).read([*wanted, *_OTHERS.names], use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise ValueError(error) from error

        def given(name: str) -> pa.StructArray:
            return rows[name].drop_null().combine_chunks()

        others = [{name: row} for name in _OTHERS.names for row in given(name).to_pylist(maps_as_pydicts="strict")]
        return cls(given("add").cast(_ADD), given("remove").cast(_REMOVE), msgspec.convert(others, list[Action]))

    def encode(self) -> bytes:
        others = pa.Table.from_pylist(msgspec.to_builtins(self.others), _OTHERS)
        parts = others, pa.table({"add": self.adds}), pa.table({"remove": self.removes})
        output = pa.BufferOutputStream()
        rows = pa.concat_tables(parts, promote_options="default")
        pq.write_table(rows, output, use_dictionary=False, write_statistics=False, store_schema=False)
        content: bytes = output.getvalue().to_pybytes()
        return content

    def __len__(self) -> int:
        return len(self.adds) + len(self.removes) + len(self.others)

    def files(self) -> Iterator[DataFile | None]:
        columns = (self.adds.field(name).to_pylist() for name in ("path", "size", "modificationTime", "stats"))
        return starmap(added_file, zip(*columns, strict=True))

    def after(self, actions: Sequence[Action], *, replaced_since_ms: int) -> Checkpoint:
        """With these actions, and without the tombstones of files that were replaced earlier or had a short life."""
        last: dict[str, Action] = {}
        others: dict[object, Action] = {}
        written_at_ms: dict[str, int] = {}
        for action in (*self.others, *actions):
            if file := action.add or action.remove:
                last[file.path] = action
            elif not action.commit_info:
                others[action.txn.app_id if action.txn else action.protocol is None] = action
            if action.add:
                written_at_ms[action.add.path] = action.add.modification_time
        paths = pa.array(last.keys(), _TEXT)
        is_touched = pc.is_in(self.adds.field("path"), paths)
        earlier = {add["path"]: add["modificationTime"] for add in self.adds.filter(is_touched).to_pylist()}
        written_at_ms = earlier | written_at_ms
        tombstones = [
            remove
            for action in last.values()
            if (remove := action.remove)
            and not 0 <= remove.deletion_timestamp - written_at_ms.get(remove.path, 0) < SHORT_LIFE_MS
        ]
        adds = _joined(self.adds, is_touched, [action.add for action in last.values() if action.add])
        removes = _joined(self.removes, pc.is_in(self.removes.field("path"), paths), tombstones)
        removes = removes.filter(pc.greater_equal(removes.field("deletionTimestamp"), replaced_since_ms))
        return Checkpoint(adds, removes, list(others.values()))


def _joined(old: pa.StructArray, outdated: pa.BooleanArray, new: list[Any]) -> pa.StructArray:
    return pa.concat_arrays([old.filter(pc.invert(outdated)), pa.array(msgspec.to_builtins(new), old.type)])
