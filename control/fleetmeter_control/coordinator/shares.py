"""How one credential's cap is split among the proxies that use it."""

from collections.abc import Mapping


def split(cap: int, wanted: Mapping[str, int], *, turn: int) -> dict[str, int]:
    """Equal parts, except that what one does not want goes to the others. The parts add up to the cap.

    `turn` moves the odd calls round, so that nobody starves when there are more proxies than calls.
    """
    parts: dict[str, int] = {}
    hungry = sorted(wanted, key=wanted.__getitem__, reverse=True)
    while hungry and wanted[hungry[-1]] <= cap // len(hungry):
        name = hungry.pop()
        parts[name] = wanted[name]
        cap -= wanted[name]
    # What nobody wants yet is spread too, so that a new call seldom has to wait for the coordinator.
    takers, turn = (sorted(hungry), turn) if hungry else (sorted(wanted), 0)
    each, odd = divmod(cap, len(takers))
    for place, name in enumerate(takers):
        parts[name] = parts.get(name, 0) + each + ((place - turn) % len(takers) < odd)
    return parts
