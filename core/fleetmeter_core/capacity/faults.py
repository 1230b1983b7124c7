"""The verdicts that need no speeds: they come from failed calls, and from the cards' and the servers' own samples."""

from collections.abc import Iterator

from fleetmeter_core.capacity.evidence import Evidence, Failures, Finding, KvCache, Throttling

FAILED_SHARE_MIN = 0.1
FAILED_CALLS_MIN = 5
# So that a node that has recovered is not failing, and one that has just begun to fail is.
LATEST_CALLS = 100
# Shares are of the time in which the card or the server worked, and less of that than this says nothing.
WORKING_S_MIN = 20
THROTTLED_SHARE_MIN = 0.1
POWER_CAPPED_SHARE_MIN = 0.5
KV_CACHE_FULL_USAGE = 0.9
KV_CACHE_FULL_SHARE_MIN = 0.1
PREEMPTIONS_MIN = 3
PREEMPTED_SHARE_MIN = 0.01


def faults(evidence: Evidence, *, is_slow: bool) -> Iterator[Finding]:
    """`is_slow` says that the node decodes slower than its own past, or than identical hardware."""
    throttled = (_throttled(card, is_slow) for card in evidence.throttling if card.working_s >= WORKING_S_MIN)
    short = (_short_of_kv_cache(cache, evidence.load.calls) for cache in evidence.kv_caches)
    return filter(
        None, (_failing(evidence.failures), next(filter(None, throttled), None), next(filter(None, short), None))
    )


def _failing(failures: Failures) -> Finding | None:
    if failures.failed >= max(FAILED_CALLS_MIN, FAILED_SHARE_MIN * failures.calls):
        reason = f"The server failed {failures.failed:,} of its last {failures.calls:,} calls."
    elif failures.in_a_row >= FAILED_CALLS_MIN:
        reason = f"The server has answered no call since its last {FAILED_CALLS_MIN} failures."
    else:
        return None
    return Finding("failing", reason, "Read the server's log, and restart it or take it out of the settings.")


def _throttled(card: Throttling, is_slow: bool) -> Finding | None:
    def held_down(cause: str, seconds: float, advice: str) -> Finding:
        reason = f"{cause} held the clocks of {card.gpu} down for {seconds / card.working_s:.0%} of its working time."
        return Finding("throttled", reason, advice)

    if card.hot_s >= THROTTLED_SHARE_MIN * card.working_s:
        return held_down("Heat", card.hot_s, "Check that card's fans and the air that reaches it.")
    if card.braked_s >= THROTTLED_SHARE_MIN * card.working_s:
        return held_down("The power brake", card.braked_s, "Check the node's power supplies and that card's cables.")
    # A sound card at full load runs into the limit that it came with, so that alone is no fault.
    capped_s = card.capped_s - (0 if is_slow else card.capped_at_default_s)
    if capped_s >= POWER_CAPPED_SHARE_MIN * card.working_s:
        return held_down("Its power limit", capped_s, "Raise that card's limit if `nvidia-smi -q -d POWER` shows room.")
    return None


def _short_of_kv_cache(cache: KvCache, calls: int) -> Finding | None:
    if cache.preemptions >= max(PREEMPTIONS_MIN, PREEMPTED_SHARE_MIN * calls):
        reason = f"{cache.upstream} preempted a running call {cache.preemptions:,} times, for want of KV cache."
    elif cache.working_s >= WORKING_S_MIN and cache.full_s >= KV_CACHE_FULL_SHARE_MIN * cache.working_s:
        reason = (
            f"Calls waited in {cache.upstream} behind a full KV cache for {cache.full_s / cache.working_s:.0%} "
            "of its working time."
        )
    else:
        return None
    advice = (
        "Give the KV cache more memory or fewer bits, shorten the contexts, or add a card. More slots will not help."
    )
    return Finding("short_of_kv_cache", reason, advice)
