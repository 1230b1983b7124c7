"""What the proxy remembers of prompts, which is hashes and never text."""

import contextlib
import hashlib
import os
import secrets
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import xxhash
from msgspec import Raw, Struct

from fleetmeter_core.events.traffic import RETRY_GAP_MAX

KEY_VARIABLE = "FLEETMETER_FINGERPRINT_KEY"
ATTEMPTS_KEPT = 10_000
PREFIXES_KEPT = 50_000
PREFIX_STEP_BYTES_MIN = 64
# Each prefix is longer than the last by this part of it, so a long prompt needs only a few hundred.
PREFIX_STEP_DIVISOR = 64


class Attempt(Struct, gc=False):
    call_id: str
    failed_at: float | None = None


class Fingerprints:
    def __init__(self, data_dir: Path) -> None:
        key = os.environ.get(KEY_VARIABLE, "").strip() or _stored_key(data_dir / "fingerprint.key")
        self._keyed = hashlib.sha256(hashlib.sha256(os.fsencode(key)).digest())
        self._attempts: OrderedDict[str, Attempt] = OrderedDict()

    def of(self, tenant: str, model: str, prompt: Sequence[Raw]) -> str:
        digest = self._keyed.copy()
        digest.update(f"{tenant}\n{model}\n".encode())
        # XXH3 reads a long prompt many times faster than SHA-256, which here only has to hide it.
        for part in prompt:
            digest.update(xxhash.xxh3_128_digest(part))
        # Half of the digest cannot be extended without the key.
        return digest.hexdigest()[:32]

    def link(self, fingerprint: str, attempt: Attempt, *, declared_retry: bool, now: float) -> str | None:
        """Note an attempt, and return the id of the call that it repeats, if this proxy saw one."""
        last = self._attempts.pop(fingerprint, None)
        self._attempts[fingerprint] = attempt
        if len(self._attempts) > ATTEMPTS_KEPT:
            self._attempts.popitem(last=False)
        if last and (
            declared_retry or (last.failed_at is not None and now - last.failed_at < RETRY_GAP_MAX.total_seconds())
        ):
            return last.call_id
        return None


class RecentPrompts:
    """The prefixes that a server was sent lately, and so may have in its cache."""

    def __init__(self) -> None:
        # Two generations: the older is dropped when the newer is full.
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def repeated_share(self, model: str, prompt: bytes) -> float:
        """Note a prompt, and return how much of its start is not new."""
        if len(self._newer) > PREFIXES_KEPT:
            self._newer, self._older = set(), self._newer
        view, checksum = memoryview(prompt), zlib.crc32(model.encode())
        end = repeated = 0
        while end < len(view):
            start, end = end, min(end + max(PREFIX_STEP_BYTES_MIN, end // PREFIX_STEP_DIVISOR), len(view))
            checksum = zlib.crc32(view[start:end], checksum)
            prefix = end << 32 | checksum
            if repeated == start and (prefix in self._newer or prefix in self._older):
                repeated = end
            self._newer.add(prefix)
        return repeated / end if end else 0


def _stored_key(path: Path) -> str:
    if not path.exists():
        # Linked into place once it is whole, so that two proxies that start together agree.
        draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
        draft.touch(0o600)
        draft.write_text(secrets.token_hex(32))
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
    return path.read_text().strip()
