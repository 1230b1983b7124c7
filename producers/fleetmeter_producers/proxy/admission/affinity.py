"""Which servers are likely to have a call's prompt in their cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
import xxhash

from fleetmeter_core.deployments import Deployment, ServerId
from fleetmeter_producers.proxy.admission.callers import Caller
from fleetmeter_producers.wire.request import ModelRequest

JOBS_KEPT_MAX = 16_384
PREFIXES_KEPT = 2**17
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


@lru_cache(maxsize=1024)
def _with(servers: tuple[ServerId, ...], server: ServerId) -> tuple[ServerId, ...]:
    """Cached, so that all prefixes with the same servers share one tuple."""
    return servers if server in servers else (*servers, server)


class Affinity:
    """The fleet shares the node that each job last ran on. Servers and prefixes are known to this proxy alone."""

    def __init__(self) -> None:
        self.unsent: dict[str, str] = {}
        # A job's node, and its upstream there if this proxy placed it.
        self._jobs: OrderedDict[str, tuple[str, str | None]] = OrderedDict()
        # Hashes and, at the same places, the servers that had them. A hash takes the place of the last with its
        # remainder, so the memory never grows. A prompt that loses one prefix that way is found by the next.
        self._prefixes = array("Q", [0]) * PREFIXES_KEPT
        self._servers: list[tuple[ServerId, ...]] = [()] * PREFIXES_KEPT

    def warm(self, keys: CacheKeys, deployments: Iterable[Deployment]) -> Sequence[ServerId]:
        """Those that had the longest prefix and, among them or for want of any, the one that had the job."""
        had_prefix = next(filter(None, map(self._servers_of, keys.prefixes[: keys.long_prefixes])), ())
        if keys.job is None or keys.job not in self._jobs:
            return had_prefix
        node, upstream = self._jobs[keys.job]
        had_job = [each.server for each in deployments if each.node == node and upstream in (None, each.upstream)]
        return [server for server in had_job if server in had_prefix] or had_prefix or had_job

    def note(self, keys: CacheKeys, server: ServerId) -> None:
        for prefix in keys.prefixes:
            place = prefix % PREFIXES_KEPT
            self._servers[place], self._prefixes[place] = _with(self._servers_of(prefix), server), prefix
        if keys.job:
            if self._jobs.get(keys.job, ("",))[0] != server[0] and len(self.unsent) < JOBS_KEPT_MAX:
                self.unsent[keys.job] = server[0]
            self._keep_job(keys.job, server)

    def learn(self, nodes: dict[str, str]) -> None:
        for job, node in nodes.items():
            if self._jobs.get(job, ("",))[0] != node:
                self._keep_job(job, (node, None))

    def _servers_of(self, prefix: int) -> tuple[ServerId, ...]:
        place = prefix % PREFIXES_KEPT
        return self._servers[place] if self._prefixes[place] == prefix else ()

    def _keep_job(self, job: str, place: tuple[str, str | None]) -> None:
        self._jobs.pop(job, None)
        self._jobs[job] = place
        if len(self._jobs) > JOBS_KEPT_MAX:
            self._jobs.popitem(last=False)
