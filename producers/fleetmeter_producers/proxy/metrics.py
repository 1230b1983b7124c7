"""The proxy's /metrics."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fleetmeter_core.events import Call, Timing
from fleetmeter_producers.proxy.admission import Load
from fleetmeter_producers.proxy.upstreams import Upstreams
from fleetmeter_producers.spool import spool_bytes

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
# The label of every model that no server lists, so that a client cannot add labels by making names up.
UNLISTED_MODEL = "other"

_LABELS = ("node", "provider", "model")
# OpenTelemetry's bounds for the first token, and on from its 10 s, which an overloaded node passes.
_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 320)
_PROMPT_RATES = (10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000)
_DECODE_RATES = (1, 2.5, 5, 7.5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 250, 500, 1000)
_HISTOGRAMS = (
    ("fleetmeter_queue_seconds", "The wait before a server began on a call", _SECONDS),
    ("fleetmeter_first_token_seconds", "From the send to the first output of a stream", _SECONDS),
    ("fleetmeter_prompt_tokens_per_second", "Prompt speed, cached tokens left out", _PROMPT_RATES),
    ("fleetmeter_decode_tokens_per_second", "Decode speed", _DECODE_RATES),
)
_TOKEN_KINDS = ("input", "cached", "cache_write", "output", "reasoning")


class Metrics:
    def __init__(self, gauges: "Gauges") -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        registry.register(gauges)
        self._histograms = [
            Histogram(name, text, _LABELS, buckets=buckets, registry=registry) for name, text, buckets in _HISTOGRAMS
        ]
        self._tokens = Counter("fleetmeter_tokens", "Tokens, by kind", (*_LABELS, "kind"), registry=registry)
        self._calls = Counter("fleetmeter_calls", "Calls, by outcome", (*_LABELS, "outcome"), registry=registry)
        # Looking a series up by its labels costs more than adding to it.
        self._series: dict[tuple[str, ...], tuple[Counter, list[Counter], list[Histogram]]] = {}

    def observe(self, call: Call, timing: Timing, *, listed: bool) -> None:
        key = (call.node, call.provider, call.model if listed else UNLISTED_MODEL, call.outcome)
        if key not in self._series:
            self._series[key] = (
                self._calls.labels(*key),
                [self._tokens.labels(*key[:3], kind) for kind in _TOKEN_KINDS],
                [histogram.labels(*key[:3]) for histogram in self._histograms],
            )
        calls, tokens, histograms = self._series[key]
        calls.inc()
        counts = (
            call.input_tokens,
            call.cached_tokens,
            call.cache_write_tokens,
            call.output_tokens,
            call.reasoning_tokens,
        )
        for counter, count in zip(tokens, counts, strict=True):
            if count:
                counter.inc(count)
        figures = (_seconds(timing.queued_ms), _seconds(timing.first_token_ms), timing.prompt_tps, timing.decode_tps)
        for histogram, figure in zip(histograms, figures, strict=True):
            if figure is not None:
                histogram.observe(figure)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class Gauges(Collector):
    """What is read when Prometheus asks."""

    def __init__(self, loads: Callable[[], Sequence[Load]], upstreams: Upstreams, spool: Path) -> None:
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
        for name, server in self._upstreams.servers.items():
            up.add_metric([name], bool(server.up))
        yield up
        yield GaugeMetricFamily(
            "fleetmeter_proxy_spool_bytes", "What the spool holds unshipped", spool_bytes(self._spool)
        )


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
