"""Remembers the checks that `verify` has passed, each by a digest of all that its answer depends on.

That is every byte of the files that it read, what the ledger says of those files, its other inputs, and the source of
this program. So a later run reads all the files again, but works out only what one of those has changed for.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import batched, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

import fleetmeter_core
import fleetmeter_streams
import fleetmeter_warehouse
from fleetmeter_transport.disk import replace_durably
from fleetmeter_warehouse.ledger import DataFile
from fleetmeter_warehouse.ledger.storage import Storage

_DIGEST_BYTES = xxh3_128().digest_size
_READ_BYTES = 2**20
# A run with --since passes few checks, and must not forget the others. Those of replaced files fall out in time.
_EARLIER_CHECKS_MAX = 250_000


class PassedChecks:
    """Without a path, it remembers nothing. Several threads may use it at once."""

    def __init__(self, storage: Storage, path: Path | None) -> None:
        self._storage, self._path = storage, path
        self._file_digests: dict[str, bytes] = {}
        self._passed: set[bytes] = set()
        self._earlier: dict[bytes, None] = {}
        if path:
            with suppress(OSError):
                self._earlier = dict.fromkeys(map(bytes, batched(path.read_bytes(), _DIGEST_BYTES, strict=False)))

    def run(
        self, name: str, files: Iterable[DataFile], inputs: object, check: Callable[[], Iterable[str]]
    ) -> list[str]:
        """What the check finds wrong. It must depend only on the files, and on what `repr` shows of the inputs."""
        if self._path is None:
            return list(check())
        described = [(it.path, it.rows, it.first_us, it.last_us, self._digest_of(it)) for it in files]
        digest = xxh3_128(repr((_program_digest(), name, inputs, sorted(described))).encode()).digest()
        found = [] if digest in self._earlier else list(check())
        if not found:
            self._passed.add(digest)
        return found

    def save(self) -> None:
        """A backup that cannot be written to is still checked, from the start each time."""
        if self._path:
            earlier = (digest for digest in self._earlier if digest not in self._passed)
            with suppress(OSError):
                replace_durably(self._path, b"".join((*self._passed, *islice(earlier, _EARLIER_CHECKS_MAX))))

    def _digest_of(self, file: DataFile) -> bytes:
        if file.path not in self._file_digests:
            try:
                with self._storage.filesystem.open_input_stream(f"{self._storage.root}/{file.path}") as stream:
                    digest = xxh3_128()
                    while part := stream.read_buffer(_READ_BYTES):
                        digest.update(part)
            except OSError:
                # This matches nothing, so the check runs, and names the failure.
                return os.urandom(_DIGEST_BYTES)
            self._file_digests[file.path] = digest.digest()
        return self._file_digests[file.path]


@cache
def _program_digest() -> bytes:
    """Any upgrade may change a rule or a check."""
    digest = xxh3_128(f"{pa.__version__} {np.__version__}".encode())
    for package in (fleetmeter_core, fleetmeter_warehouse, fleetmeter_streams):
        for source in sorted(Path(package.__path__[0]).rglob("*")):
            if source.suffix in (".py", ".sql"):
                digest.update(source.read_bytes())
    return digest.digest()
