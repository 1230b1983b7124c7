"""How one credential's cap is split among the proxies that use it."""

from collections.abc import Mapping

from fleetmeter_core.coordination import Demand

# A split takes time in proportion to the proxies. So in a large fleet, it is made only this often for each round of
# their heartbeats.
_SPLITS_PER_ROUND = 16


class CapShares:
    """The proxies that use one credential."""

    def __init__(self) -> None:
        self.demands: dict[str, Demand] = {}
        self._granted: dict[str, int] = {}
        # The sum of all claims.
        self._claimed = 0
        self._parts: dict[str, int] = {}
        self._grants_since_split = 0

    def note(self, proxy: str, demand: Demand | None) -> None:
        """None if it no longer uses the credential."""
        self._claimed -= self._claim(proxy)
        if demand is None:
            del self.demands[proxy]
            self._granted.pop(proxy, None)
        else:
            self.demands[proxy] = demand
        self._claimed += self._claim(proxy)

    def grant(self, proxy: str, cap: int, *, turn: int) -> int:
        """Its part of the cap, but never what another proxy may still be using."""
        self._grants_since_split += 1
        if self._grants_since_split >= len(self.demands) // _SPLITS_PER_ROUND:
            wanted = {name: demand.in_flight + demand.waiting for name, demand in self.demands.items()}
            self._parts, self._grants_since_split = split(cap, wanted, turn=turn), 0
        others = self._claimed - self._claim(proxy)
        self._granted[proxy] = max(min(self._parts.get(proxy, 0), cap - others), 0)
        self._claimed = others + self._claim(proxy)
        return self._granted[proxy]

    def _claim(self, proxy: str) -> int:
        """The most that it can have in flight, whether or not the last reply has reached it."""
        demand = self.demands.get(proxy)
        return max(demand.in_flight, demand.calls_max, self._granted.get(proxy, 0)) if demand else 0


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
