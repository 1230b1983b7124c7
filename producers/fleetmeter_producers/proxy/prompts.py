"""What the proxy remembers of prompts, which is hashes and never text."""

import contextlib
import hashlib
import os
import secrets
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from math import inf
from pathlib import Path

import xxhash
from msgspec import Raw, Struct

from fleetmeter_core.events.traffic import RETRY_GAP_MAX

KEY_VARIABLE = "FLEETMETER_FINGERPRINT_KEY"
ATTEMPTS_KEPT = 10_000
_RETRY_GAP_MAX_S = RETRY_GAP_MAX.total_seconds()
PREFIXES_KEPT = 2**17
PREFIX_STEP_BYTES_MIN = 64
# Each prefix is longer than the last by this part of it, so a long prompt needs only a few hundred.
PREFIX_STEP_DIVISOR = 64


class Attempt(Struct, gc=False):
    call_id: str
    ended_at: float = inf
    failed: bool = False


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
        if last and (declared_retry or (last.failed and now - last.ended_at < _RETRY_GAP_MAX_S)):
            return last.call_id
        return None

    def forget_old(self, now: float) -> None:
        """Drop the attempts that ended too long ago for a retry to follow."""
        attempts = self._attempts
        while attempts and now - next(iter(attempts.values())).ended_at >= _RETRY_GAP_MAX_S:
            attempts.popitem(last=False)


class RecentPrompts:
    """The prefixes that a server was sent lately, and so may have in its cache."""

    def __init__(self) -> None:
        # A hash takes the place of the last with its remainder, so the memory never grows.
        self._prefixes = array("Q", [0]) * PREFIXES_KEPT

    def repeated_share(self, model: str, prompt: bytes) -> float:
        """Note a prompt, and return how much of its start is not new."""
        view, checksum = memoryview(prompt), zlib.crc32(model.encode())
        end = repeated = 0
        while end < len(view):
            start, end = end, min(end + max(PREFIX_STEP_BYTES_MIN, end // PREFIX_STEP_DIVISOR), len(view))
            checksum = zlib.crc32(view[start:end], checksum)
            prefix, place = end << 32 | checksum, checksum % PREFIXES_KEPT
            if self._prefixes[place] == prefix:
                repeated = end
            self._prefixes[place] = prefix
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
