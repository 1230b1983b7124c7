"""Whether a server's retries reuse its cache."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

# Worst first.
CacheState = Literal["stopped", "never", "reused"]

# A retry reused the cache if it processed less than this share of its prompt again. An attempt that is cancelled
# early leaves little to reuse, so the share is high.
REUSED_BELOW_SHARE = 0.7
RETRIES_MIN = 3
# A run of misses is bad luck, and no change, unless the earlier retries make it less likely than this.
LUCK_MAX = 0.01
# The share of retries that still reuse the cache on a server that has stopped.
STOPPED_SHARE_MAX = 0.25


def cache_state(reused: Sequence[bool]) -> tuple[CacheState | None, int | None]:
    """From whether each retry reused the cache, oldest first: the state and, if it stopped, at which retry."""
    lead = list(accumulate((1 if hit else -1 for hit in reused), initial=0))
    # Hits lead misses by the most just before the change.
    change = len(reused) - lead[::-1].index(max(lead))
    hits_before, hits_after, after = sum(reused[:change]), sum(reused[change:]), len(reused) - change
    if after < RETRIES_MIN or hits_after > STOPPED_SHARE_MAX * after:
        return ("reused" if any(reused) else None), None
    if not hits_before:
        return "never", None
    miss_chance = (change - hits_before + 1) / (change + 2)
    if miss_chance ** (after - 2 * hits_after) < LUCK_MAX:
        return "stopped", change
    return "reused", None
