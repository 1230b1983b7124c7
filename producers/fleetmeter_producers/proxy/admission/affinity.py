"""Which servers are likely to have a call's prompt in their cache."""

import hashlib
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
import xxhash

from fleetmeter_core.deployments import Deployment, ServerId
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.wire.request import ModelRequest

UNSENT_JOBS_MAX = 16_384
# For jobs, and as many for prefixes.
PLACES = 2**17
# About 256 tokens. A shorter prefix is quicker to compute again than to wait for.
PREFIX_BYTES_MIN = 1024
# Each prefix is this much longer than the last, so that a long prompt has a few dozen.
PREFIX_GROWTH = 1.25
# A prefix that is a smaller part of its prompt, such as a system prompt that all calls share, draws no call.
PREFIX_SHARE_MIN = 0.1


class CacheKeys(NamedTuple):
    job: str | None
    # Hashes of the prompt's prefixes, the longest first, and how many of them are long enough to draw the call.
    prefixes: list[int]
    long_prefixes: int


def cache_keys(caller: Caller, request: ModelRequest) -> CacheKeys:
    job = msgspec.json.encode((caller.tenant, caller.job, request.model))
    prompt = memoryview(b"".join(request.prompt) if request.format.generates else b"")
    digest, prefixes, long_prefixes = xxhash.xxh3_64(request.model.encode()), [], 0
    start, end = 0, PREFIX_BYTES_MIN
    while end <= len(prompt):
        digest.update(prompt[start:end])
        prefixes.append(digest.intdigest())
        long_prefixes += end >= PREFIX_SHARE_MIN * len(prompt)
        start, end = end, int(end * PREFIX_GROWTH)
    job_key = hashlib.blake2b(job, digest_size=8).hexdigest() if caller.job else None
    return CacheKeys(job_key, prefixes[::-1], long_prefixes)


class _FixedMap[Value: Hashable]:
    """A map whose memory never grows: a key takes the place of the last whose hash had the same remainder."""

    def __init__(self) -> None:
        self._hashes = array("q", [0]) * PLACES
        self.values: list[Value | None] = [None] * PLACES
        # Most values are equal, and then share one object.
        self._shared: Callable[[Value], Value] = lru_cache(maxsize=4096)(lambda value: value)

    def get(self, key: Hashable) -> Value | None:
        place = hash(key) % PLACES
        return self.values[place] if self._hashes[place] == hash(key) else None

    def put(self, key: Hashable, value: Value) -> None:
        place = hash(key) % PLACES
        self._hashes[place], self.values[place] = hash(key), self._shared(value)


class Affinity:
    """The fleet shares the node that each job last ran on. Servers and prefixes are known to this proxy alone."""

    def __init__(self) -> None:
        self.unsent: dict[str, str] = {}
        # A job's node, and its upstream there if this proxy placed it.
        self._jobs = _FixedMap[tuple[str, str | None]]()
        # The servers that had a prefix. A prompt whose longest one has lost its place is found by the next.
        self._prefixes = _FixedMap[tuple[ServerId, ...]]()

    def warm(self, keys: CacheKeys, deployments: Iterable[Deployment]) -> Sequence[ServerId]:
        """Those that had the longest prefix and, among them or for want of any, the one that had the job."""
        had_prefix = next(filter(None, map(self._prefixes.get, keys.prefixes[: keys.long_prefixes])), ())
        if keys.job is None or (place := self._jobs.get(keys.job)) is None:
            return had_prefix
        node, upstream = place
        had_job = [each.server for each in deployments if each.node == node and upstream in (None, each.upstream)]
        return [server for server in had_job if server in had_prefix] or had_prefix or had_job

    def note(self, keys: CacheKeys, server: ServerId) -> None:
        for prefix in keys.prefixes:
            if server not in (servers := self._prefixes.get(prefix) or ()):
                self._prefixes.put(prefix, (*servers, server))
        if keys.job:
            if self._node_of(keys.job) != server[0] and len(self.unsent) < UNSENT_JOBS_MAX:
                self.unsent[keys.job] = server[0]
            self._jobs.put(keys.job, server)

    def learn(self, nodes: dict[str, str]) -> None:
        for job, node in nodes.items():
            if self._node_of(job) != node:
                self._jobs.put(job, (node, None))

    def _node_of(self, job: str) -> str | None:
        return place[0] if (place := self._jobs.get(job)) else None
