"""The proxy's /metrics."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import inf
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fleetmeter_core.clock import fleet_clock
from fleetmeter_core.events.traffic import Call, Timing
from fleetmeter_producers.proxy.admission import ModelLoad
from fleetmeter_producers.proxy.upstreams import Upstreams
from fleetmeter_transport.spool import spool_bytes

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
# The label of every model that no server lists, so that a client cannot add labels by making names up.
UNLISTED_MODEL = "other"

_LABELS = ("node", "provider", "model")
# OpenTelemetry's bounds for the first token, and on from its 10 s, which an overloaded node passes.
_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 320)
_PROMPT_RATES = (10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000)
_DECODE_RATES = (1, 2.5, 5, 7.5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 250, 500, 1000)


class _Histogram(NamedTuple):
    name: str
    text: str
    bounds: tuple[float, ...]
    # Its figure is this field of a Timing, divided by this.
    field: str
    divisor: int = 1


_HISTOGRAMS = (
    _Histogram("fleetmeter_queue_seconds", "The wait before a server began on a call", _SECONDS, "queued_ms", 1000),
    _Histogram(
        "fleetmeter_first_token_seconds", "From the send to a stream's first output", _SECONDS, "first_token_ms", 1000
    ),
    _Histogram("fleetmeter_prompt_tokens_per_second", "Prompt speed, without the cache", _PROMPT_RATES, "prompt_tps"),
    _Histogram("fleetmeter_decode_tokens_per_second", "Decode speed", _DECODE_RATES, "decode_tps"),
)
_TOKEN_KINDS = ("input", "cached", "cache_write", "output", "reasoning")
_UNCOUNTED_CALLS_MAX = 64
_bound_text: Callable[[float], str] = floatToGoString


class _Totals:
    """Of the calls with one node, provider and model."""

    def __init__(self) -> None:
        # Counting a few dozen calls together costs a tenth of what counting each as it ends does.
        self.uncounted: list[tuple[Call, Timing]] = []
        self.calls: Counter[str] = Counter()
        self.tokens = dict.fromkeys(_TOKEN_KINDS, 0)
        # By histogram: the sum of its figures, and how many were at most each bound.
        self.sums = dict.fromkeys(_HISTOGRAMS, 0.0)
        self.buckets = {histogram: dict.fromkeys((*histogram.bounds, inf), 0) for histogram in _HISTOGRAMS}

    def count(self) -> None:
        calls, timings = [call for call, _ in self.uncounted], [timing for _, timing in self.uncounted]
        self.uncounted.clear()
        self.calls.update(map(attrgetter("outcome"), calls))
        for kind in _TOKEN_KINDS:
            self.tokens[kind] += sum(filter(None, map(attrgetter(f"{kind}_tokens"), calls)))
        for histogram, buckets in self.buckets.items():
            measured = map(attrgetter(histogram.field), timings)
            figures = sorted([figure / histogram.divisor for figure in measured if figure is not None])
            self.sums[histogram] += sum(figures)
            for bound in buckets:
                buckets[bound] += bisect_right(figures, bound)


class Metrics(Collector):
    def __init__(self, gauges: Gauges) -> None:
        self._gauges = gauges
        self._totals: defaultdict[tuple[str, ...], _Totals] = defaultdict(_Totals)

    def observe(self, call: Call, timing: Timing, *, listed: bool) -> None:
        totals = self._totals[call.node, call.provider, call.model if listed else UNLISTED_MODEL]
        totals.uncounted.append((call, timing))
        if len(totals.uncounted) >= _UNCOUNTED_CALLS_MAX:
            totals.count()

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        histograms = {each: HistogramMetricFamily(each.name, each.text, labels=_LABELS) for each in _HISTOGRAMS}
        tokens = CounterMetricFamily("fleetmeter_tokens", "Tokens, by kind", labels=(*_LABELS, "kind"))
        calls = CounterMetricFamily("fleetmeter_calls", "Calls, by outcome", labels=(*_LABELS, "outcome"))
        for labels, totals in self._totals.items():
            totals.count()
            for histogram, family in histograms.items():
                buckets = [(_bound_text(bound), count) for bound, count in totals.buckets[histogram].items()]
                family.add_metric(labels, buckets, totals.sums[histogram])
            for counter, counts in ((tokens, totals.tokens), (calls, totals.calls)):
                for label, count in counts.items():
                    counter.add_metric((*labels, label), count)
        yield from (*self._gauges.collect(), *histograms.values(), tokens, calls)


class Gauges:
    """What is read when Prometheus asks."""

    def __init__(self, loads: Callable[[], Sequence[ModelLoad]], upstreams: Upstreams, spool: Path) -> None:
        self._loads, self._upstreams, self._spool = loads, upstreams, spool

    def collect(self) -> Iterator[GaugeMetricFamily]:
        loads = self._loads()
        for field, text in (("slots_in_use", "Calls that a server is running"), ("queue_depth", "Calls that wait")):
            totals: dict[tuple[str, ...], int] = {}
            for load in loads:
                labels = (load.node, load.provider, load.model)
                totals[labels] = totals.get(labels, 0) + getattr(load, field)
            gauge = GaugeMetricFamily(f"fleetmeter_{field}", text, labels=_LABELS)
            for key, total in totals.items():
                gauge.add_metric(key, total)
            yield gauge
        up = GaugeMetricFamily(
            "fleetmeter_upstream_up", "Whether a server answered when last asked", labels=["upstream"]
        )
        resting = GaugeMetricFamily(
            "fleetmeter_upstream_resting", "Whether a server is passed over after failed calls", labels=["upstream"]
        )
        for name, server in self._upstreams.servers.items():
            up.add_metric([name], bool(server.up))
            resting.add_metric([name], server.health.state == "resting")
        yield from (up, resting)
        yield GaugeMetricFamily(
            "fleetmeter_proxy_clock_offset_seconds", "How far this machine is ahead of the fleet", fleet_clock.offset_s
        )
        yield GaugeMetricFamily(
            "fleetmeter_proxy_spool_bytes", "What the spool holds unshipped", spool_bytes(self._spool)
        )
