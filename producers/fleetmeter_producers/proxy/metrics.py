"""The proxy's /metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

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
# The last of each is what its figure is divided by.
_HISTOGRAMS = (
    ("fleetmeter_queue_seconds", "The wait before a server began on a call", _SECONDS, 1000),
    ("fleetmeter_first_token_seconds", "From the send to the first output of a stream", _SECONDS, 1000),
    ("fleetmeter_prompt_tokens_per_second", "Prompt speed, cached tokens left out", _PROMPT_RATES, 1),
    ("fleetmeter_decode_tokens_per_second", "Decode speed", _DECODE_RATES, 1),
)
_figures = attrgetter("queued_ms", "first_token_ms", "prompt_tps", "decode_tps")
_TOKEN_KINDS = ("input", "cached", "cache_write", "output", "reasoning")
_UNCOUNTED_CALLS_MAX = 64


class Metrics:
    def __init__(self, gauges: Gauges) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        registry.register(gauges)
        self._histograms = [
            (Histogram(name, text, _LABELS, buckets=buckets, registry=registry), divisor)
            for name, text, buckets, divisor in _HISTOGRAMS
        ]
        self._tokens = Counter("fleetmeter_tokens", "Tokens, by kind", (*_LABELS, "kind"), registry=registry)
        self._calls = Counter("fleetmeter_calls", "Calls, by outcome", (*_LABELS, "outcome"), registry=registry)
        # Counting a few dozen calls together costs a third of what counting each as it ends does.
        self._uncounted: defaultdict[tuple[str, ...], list[tuple[Call, Timing]]] = defaultdict(list)

    def observe(self, call: Call, timing: Timing, *, listed: bool) -> None:
        key = (call.node, call.provider, call.model if listed else UNLISTED_MODEL, call.outcome)
        self._uncounted[key].append((call, timing))
        if len(self._uncounted[key]) >= _UNCOUNTED_CALLS_MAX:
            self._count(key)

    def render(self) -> bytes:
        for key in list(self._uncounted):
            self._count(key)
        return generate_latest(self._registry)

    def _count(self, key: tuple[str, ...]) -> None:
        calls, timings = zip(*self._uncounted.pop(key), strict=True)
        labels = key[: len(_LABELS)]
        self._calls.labels(*key).inc(len(calls))
        for kind in _TOKEN_KINDS:
            self._tokens.labels(*labels, kind).inc(sum(filter(None, map(attrgetter(f"{kind}_tokens"), calls))))
        columns = zip(*map(_figures, timings), strict=True)
        for (histogram, divisor), figures in zip(self._histograms, columns, strict=True):
            observe = histogram.labels(*labels).observe
            for figure in figures:
                if figure is not None:
                    observe(figure / divisor)


class Gauges(Collector):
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
