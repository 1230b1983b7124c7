"""Whose a call is once it has been reassigned. Reassignments apply in their order, each to the result of the last."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from fleetmeter_core.events.reassignments import Reassignment, ReassignmentUndone

# What a reassignment may be narrowed by, besides time. A call has fields of the same names.
SELECTORS = ("job", "user", "key_id")


def standing(made: Iterable[Reassignment], undone: Iterable[ReassignmentUndone]) -> list[Reassignment]:
    undone_ids = {event.reassignment_id for event in undone}
    return sorted((move for move in made if move.id not in undone_ids), key=lambda move: move.order)


def tenant_after(
    moves: Sequence[Reassignment], tenant: str, at: datetime, *, job: str | None, user: str | None, key_id: str | None
) -> str:
    labels = dict(zip(SELECTORS, (job, user, key_id), strict=True))
    for move in moves:
        in_time = (move.since is None or move.since <= at) and (move.until is None or at < move.until)
        if move.tenant == tenant and in_time and all(getattr(move, name) in (None, labels[name]) for name in labels):
            tenant = move.to
    return tenant


def sources_of(moves: Sequence[Reassignment], tenant: str, now: datetime) -> set[str]:
    """The tenants whose calls from now on may become this one's, itself included."""
    sources = {tenant}
    for move in reversed(moves):
        if move.to in sources and (move.until is None or now < move.until):
            sources.add(move.tenant)
    return sources
