"""Ollama's /api/chat, /api/generate, /api/embed and /api/embeddings."""

from typing import Any

import msgspec

from fleetmeter_producers.wire.reply import Parser, ServerTimings, decoder, duration_ms

_NANOSECOND_MS = 1e-6
_USUAL_NAMES = {
    "prompt_eval_count": "prompt_tokens",
    "prompt_eval_cached_count": "cached_tokens",
    "eval_count": "completion_tokens",
}


class _Message(msgspec.Struct, gc=False):
    content: Any = None
    thinking: Any = None
    tool_calls: Any = None


class _Line(msgspec.Struct, gc=False):
    model: Any = None
    message: _Message | None = None
    response: Any = None
    thinking: Any = None
    error: Any = None
    done: Any = None
    prompt_eval_count: Any = None
    prompt_eval_cached_count: Any = None
    eval_count: Any = None
    total_duration: Any = None
    load_duration: Any = None
    prompt_eval_duration: Any = None
    eval_duration: Any = None


_decode = decoder(_Line)


class OllamaParser(Parser):
    def read(self, document: bytes) -> bool:
        reading, line = self.reading, _decode(document)
        if message := line.message:
            reading.add_output(message.content or message.tool_calls)
            reading.add_reasoning(message.thinking)
        else:
            reading.add_output(line.response)
            reading.add_reasoning(line.thinking)
        if line.error:
            reading.error = line.error
        if line.done or line.prompt_eval_count:
            reading.close()
            reading.model = line.model
            last = msgspec.structs.asdict(line)
            self._read_usage({ours: last[theirs] for theirs, ours in _USUAL_NAMES.items()})
            reading.timings = _timings(last)
        return False


def _timings(line: dict[str, Any]) -> ServerTimings:
    total_ms, load_ms, prompt_ms, decode_ms = (
        duration_ms(line, f"{part}_duration", _NANOSECOND_MS) for part in ("total", "load", "prompt_eval", "eval")
    )
    timings = ServerTimings(prompt_ms=prompt_ms, decode_ms=decode_ms)
    if total_ms and prompt_ms:
        # The wait for a slot is what the three parts leave of the total. A duration of zero is left out.
        timings.queued_ms = max(total_ms - (load_ms or 0) - prompt_ms - (decode_ms or 0), 0)
    return timings
