"""The load and the KV cache that vLLM and SGLang publish."""

import os
from collections import defaultdict

from prometheus_client.samples import Sample

from fleetmeter_core.settings.proxy import Upstream
from fleetmeter_producers.sampler.scrape import scrape
from fleetmeter_producers.sampler.windows import Reading, Window

_VLLM_CACHE = "vllm:cache_config_info"
_FIGURES = {
    "vllm:num_requests_running": "running_calls",
    "vllm:num_requests_waiting": "waiting_calls",
    "vllm:kv_cache_usage_perc": "kv_cache_usage",
    "vllm:gpu_cache_usage_perc": "kv_cache_usage",
    "vllm:num_preemptions_total": "preemptions",
    _VLLM_CACHE: "kv_cache_tokens",
    "sglang:num_running_reqs": "running_calls",
    "sglang:num_queue_reqs": "waiting_calls",
    "sglang:token_usage": "kv_cache_usage",
    "sglang:num_retracted_requests_total": "preemptions",
    "sglang:max_total_num_tokens": "kv_cache_tokens",
}

# By figure, its value for each data-parallel engine.
_Engines = defaultdict[str, dict[str | None, float]]


def read_server(upstream: Upstream) -> list[Reading]:
    """One for each model. Other servers than those two give none."""
    key = os.environ.get(upstream.api_key_env or "", "").strip()
    samples = scrape(upstream.url, _FIGURES, key=key, ca_file=upstream.ca_file)
    models = {name: _Engines(dict) for sample in samples if (name := sample.labels.get("model_name"))}
    for sample in samples:
        labels = sample.labels
        value = _cache_tokens(sample) if sample.name == _VLLM_CACHE else sample.value
        # vLLM's cache settings name no model.
        for name in [labels["model_name"]] if labels.get("model_name") else models:
            engines, engine = models[name][_FIGURES[sample.name]], labels.get("engine") or labels.get("dp_rank")
            # The tensor-parallel ranks of one engine all report the same calls.
            engines[engine] = max(engines.get(engine, 0), value)
    return [_reading(upstream, model, figures) for model, figures in models.items()]


def _cache_tokens(info: Sample) -> int:
    def number(label: str) -> int:
        text = info.labels.get(label, "")
        return int(text) if text.isdecimal() and len(text) < 12 else 0

    return number("kv_cache_size_tokens") or number("num_gpu_blocks") * number("block_size")


def _reading(upstream: Upstream, model: str, figures: _Engines) -> Reading:
    gauges = {name: sum(engines.values()) for name, engines in figures.items()}
    if "kv_cache_usage" in gauges:
        # Calls wait as soon as their own engine's cache is full.
        gauges["kv_cache_usage"] = min(max(figures["kv_cache_usage"].values()), 1)
    if not gauges.get("kv_cache_tokens"):
        gauges.pop("kv_cache_tokens", None)
    # SGLang publishes this counter only from the first preemption on.
    counters = {"preemptions": gauges.pop("preemptions", 0)}
    working = bool(gauges.get("running_calls") or gauges.get("waiting_calls"))
    return Reading({"upstream": upstream.name, "model": model}, working, gauges, counters)


def server_figures(window: Window) -> dict[str, object]:
    figures = {**window.means, **window.increases}
    whole = ("kv_cache_tokens", "preemptions")
    return {name: round(value) if name in whole else round(value, 4) for name, value in figures.items()}
