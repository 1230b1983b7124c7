"""The timings that servers add to the OpenAI and Anthropic formats."""

from typing import Any

import msgspec

from fleetmeter_core.events.fields import DURATION_MAX
from fleetmeter_producers.wire.reply import Reading, ServerTimings, count, duration_ms, member


class Timed(msgspec.Struct, gc=False):
    timings: Any = None  # llama.cpp, and newer Ollama
    metrics: Any = None  # vLLM
    stats: Any = None  # LM Studio, under /api/v0


def read_timings(reading: Reading, event: Timed) -> None:
    if event.timings:
        _read_llama_cpp(reading, event.timings)
    elif event.metrics:
        reading.timings = ServerTimings(
            queued_ms=duration_ms(event.metrics, "queue_time_ms"),
            prompt_ms=duration_ms(event.metrics, "time_to_first_token_ms"),
            decode_ms=duration_ms(event.metrics, "generation_time_ms"),
        )
    elif event.stats:
        _read_lm_studio(reading, event.stats)


def _read_lm_studio(reading: Reading, stats: Any) -> None:
    reading.timings = ServerTimings(prompt_ms=duration_ms(stats, "time_to_first_token", 1000))
    # From its rate, since its generation_time is not documented to leave the prompt out.
    tokens, rate = reading.output_tokens, member(stats, "tokens_per_second")
    if tokens and type(rate) in (int, float) and rate > tokens / DURATION_MAX.total_seconds():
        reading.timings.decode_ms = (tokens - 1) * 1000 / rate


def _read_llama_cpp(reading: Reading, timings: Any) -> None:
    predicted = count(timings, "predicted_n")
    reading.timings = ServerTimings(
        prompt_ms=duration_ms(timings, "prompt_ms"),
        decode_ms=duration_ms(timings, "predicted_ms"),
        decode_tokens=predicted,
    )
    if None in (reading.input_tokens, reading.cached_tokens, reading.output_tokens):
        _fill_missing_counts(reading, count(timings, "cache_n"), count(timings, "prompt_n"), predicted)


def _fill_missing_counts(reading: Reading, cached: int | None, processed: int | None, predicted: int | None) -> None:
    if processed is None:
        return
    if reading.input_tokens is None:
        reading.input_tokens = processed + (cached or 0)
    if reading.cached_tokens is None:
        # Older versions have no cache_n. Nor has Ollama, whose prompt_n is the whole prompt, cached or not.
        reading.cached_tokens = (max(reading.input_tokens - processed, 0) or None) if cached is None else cached
    if reading.output_tokens is None:
        reading.output_tokens, reading.outputs_counted = predicted, reading.outputs
