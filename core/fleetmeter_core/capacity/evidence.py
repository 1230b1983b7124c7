"""What `diagnose` knows of a model on a node, and what it can find."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from fleetmeter_core.capacity.speeds import Cell

# Worst first.
Verdict = Literal[
    "failing",
    "throttled",
    "short_of_kv_cache",
    "slower_than_identical",
    "too_small",
    "oversubscribed",
    "busy",
    "prefill_bound",
    "regressed",
    "healthy",
    "not_enough_data",
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

# So that a few calls with very long waits make no verdict.
WAITING_SHARE_MIN = 0.1
WAITING_CALLS_MIN = 2


class Load(NamedTuple):
    """Sums over the calls in the range. Each figure has the count of the calls that measured it."""

    calls: int = 0
    failed_calls: int = 0
    timed_calls: int = 0
    queued_calls: int = 0
    queued_ms: float = 0
    long_queued_calls: int = 0
    server_wait_calls: int = 0
    server_wait_ms: float = 0
    long_server_wait_calls: int = 0
    concurrency_calls: int = 0
    concurrency: float = 0
    # The calls whose time is known for both the prompt and the reply.
    split_calls: int = 0
    prompt_ms: float = 0
    decode_ms: float = 0
    prefill_heavy_calls: int = 0

    @property
    def waits_in_server(self) -> bool:
        return self.long_server_wait_calls >= max(WAITING_CALLS_MIN, WAITING_SHARE_MIN * self.server_wait_calls)


class Overlap(NamedTuple):
    """The most calls that a server had been sent at once, and the most that it worked on at once."""

    sent: int
    running: int


class Failures(NamedTuple):
    """Of a server's latest calls. A request that it turned down as the caller's mistake is no failure."""

    calls: int = 0
    failed: int = 0
    # Failures since it last answered, counted up to a few.
    in_a_row: int = 0


class Throttling(NamedTuple):
    """The seconds in which one GPU worked, and those of them in which its clocks were held down."""

    gpu: str
    working_s: float
    hot_s: float
    braked_s: float
    capped_s: float
    # The part of `capped_s` in which its power limit is known not to have been lowered.
    capped_at_default_s: float


class KvCache(NamedTuple):
    upstream: str
    tokens: int | None
    # The seconds in which the server worked, and those of them in which calls waited while its cache was full.
    working_s: float
    full_s: float
    preemptions: int


@dataclass(frozen=True)
class Evidence:
    """What is known of one model on one node."""

    node: str
    model: str
    hardware: str | None
    quantization: str | None
    load: Load
    # In order of time. Those before `since_us` serve only as the node's past.
    cells: Sequence[Cell]
    since_us: int
    # Needed only if calls wait in the server.
    overlap: Overlap | None = None
    # How many cards the server runs on, where that is known.
    gpus: float | None = None
    failures: Failures = Failures()  # noqa: RUF009
    throttling: Sequence[Throttling] = ()
    kv_caches: Sequence[KvCache] = ()

    def has_hardware_of(self, other: Evidence) -> bool:
        if not self.hardware or not other.hardware or self.hardware.casefold() != other.hardware.casefold():
            return False
        return not self.gpus or not other.gpus or self.gpus == other.gpus


class Finding(NamedTuple):
    verdict: Verdict
    reason: str
    advice: str | None
