"""Anthropic's Messages."""

from typing import Any

from fleetmeter_producers.wire.reply import Parser, count, decoder, member
from fleetmeter_producers.wire.timings import Timed, read_timings

_SERVERS_OWN_WORK = ("server_tool_use", "mcp_tool_use", "compaction", "fallback")


class _MessagesEvent(Timed):
    """An event of a stream, or a whole message."""

    type: Any = None
    model: Any = None
    message: Any = None
    content_block: Any = None
    delta: dict[str, Any] | None = None
    usage: Any = None
    error: Any = None


_decode = decoder(_MessagesEvent)


class MessagesParser(Parser):
    def __init__(self) -> None:
        super().__init__()
        self._usage: dict[str, Any] = {}

    def read(self, document: bytes) -> bool:
        reading, event = self.reading, _decode(document)
        if event.type == "content_block_delta" and event.delta:
            reading.add_output(event.delta.get("text") or event.delta.get("partial_json"))
            reading.add_reasoning(event.delta.get("thinking"))
            return False
        if event.type == "content_block_start":
            reading.add_output(member(event.content_block, "text") or member(event.content_block, "name"))
            reading.worked_unseen |= member(event.content_block, "type") in _SERVERS_OWN_WORK
        if event.error:
            reading.error = event.error
        if event.type == "message_stop":
            reading.complete = reading.closed = True
        elif member(event.delta, "stop_reason"):
            reading.complete = True
        reading.model = event.model or member(event.message, "model") or reading.model
        if isinstance(usage := event.usage or member(event.message, "usage"), dict):
            # Counts are running totals: a later one replaces the earlier, and one left out stands.
            self._usage.update((name, value) for name, value in usage.items() if value is not None)
            self._read_usage()
        read_timings(reading, event)
        return False

    def _read_usage(self) -> None:
        reading = self.reading
        reading.cached_tokens = self._total("cache_read_input_tokens")
        reading.cache_write_tokens = self._total("cache_creation_input_tokens")
        if (uncached := self._total("input_tokens")) is not None:
            reading.input_tokens = uncached + (reading.cached_tokens or 0) + (reading.cache_write_tokens or 0)
        reading.output_tokens = self._total("output_tokens")
        reading.reasoning_tokens = count(self._usage.get("output_tokens_details"), "thinking_tokens")

    def _total(self, name: str) -> int | None:
        """The top-level count leaves out steps that are billed: compaction, an advisor, a model that gave up."""
        total, steps = count(self._usage, name), self._usage.get("iterations")
        if total is None or not isinstance(steps, list):
            return total
        # A model that declined before any output is mostly not billed.
        return max(total, sum(count(step, name) or 0 for step in steps if count(step, "output_tokens")))
