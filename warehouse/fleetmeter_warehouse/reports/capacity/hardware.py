"""What is known of the nodes' cards and their servers' memory, from samples and from node records."""

from collections import defaultdict
from datetime import datetime
from functools import cached_property
from typing import Any

from fleetmeter_core.capacity.evidence import KvCache, Throttling
from fleetmeter_core.capacity.faults import KV_CACHE_FULL_USAGE
from fleetmeter_core.events.finance import GPU_PLACES
from fleetmeter_core.events.samples import WORKING_UTILIZATION_MIN
from fleetmeter_core.times import to_microseconds
from fleetmeter_warehouse.gpu.layout import Claim, Layout
from fleetmeter_warehouse.reports.capacity.queries import fetch
from fleetmeter_warehouse.reports.gpu_readings import REACH, sample_files
from fleetmeter_warehouse.reports.ranges import TimeRange
from fleetmeter_warehouse.reports.reader import Reader
from fleetmeter_warehouse.sql import scan

_Rows = defaultdict[str | None, list[dict[str, Any]]]


class Hardware:
    def __init__(self, reader: Reader, since: datetime, until: datetime) -> None:
        self._reader, self._period = reader, TimeRange(since, until)

    def throttling(self, node: str) -> list[Throttling]:
        return [Throttling(*(card[name] for name in Throttling._fields)) for card in self._cards[node]]

    def card_names(self, node: str | None) -> list[str | None]:
        """One for each card that the node has now. One that was replaced has no recent samples."""
        newest = max((card["last_at"] for card in self._cards[node]), default=None)
        return [card["hardware"] for card in self._cards[node] if newest - card["last_at"] < REACH]

    def kv_caches(self, node: str | None, model: str) -> list[KvCache]:
        servers = (server for server in self._servers[node] if server["model"] == model)
        return [KvCache(*(server[name] for name in KvCache._fields)) for server in servers]

    def own_gpus(self, node: str | None, model: str, upstream: str | None, at: datetime) -> float | None:
        """The GPUs that records give this server, on its node and on any others that it spans."""
        claims = [
            claim
            for claim in self._claims[node]
            if (claim.model == model if claim.model else claim.upstream == upstream)
            and claim.from_us <= to_microseconds(at) < claim.to_us
        ]
        # On each node, a record for the upstream comes before one for the model.
        by_node = {claim.node: claim.gpus for claim in sorted(claims, key=lambda claim: bool(claim.upstream))}
        return round(sum(by_node.values()), GPU_PLACES) or None

    @cached_property
    def _claims(self) -> defaultdict[str | None, list[Claim]]:
        claims = defaultdict[str | None, list[Claim]](list)
        for claim in Layout.of(self._reader.snapshot).claims:
            claims[claim.head or claim.node].append(claim)
        return claims

    @cached_property
    def _cards(self) -> _Rows:
        return self._by_node("cards", "gpu_sample", working_min=WORKING_UTILIZATION_MIN)

    @cached_property
    def _servers(self) -> _Rows:
        return self._by_node("kv_caches", "server_sample", full_usage=KV_CACHE_FULL_USAGE)

    def _by_node(self, query: str, kind: str, **rules: float) -> _Rows:
        snapshot, period, rows = self._reader.snapshot, self._period, _Rows(list)
        if files := sample_files(snapshot, kind, period):
            parameters = {"since": period.since, "until": period.until, **rules}
            for row in fetch(self._reader, query, [], parameters, {"samples": scan(snapshot, kind, files)}).to_pylist():
                rows[row["node"]].append(row)
        return rows
