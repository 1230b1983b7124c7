"""OpenAI's Responses."""

from typing import Any

from fleetmeter_producers.wire.reply import Parser, count, decoder, member
from fleetmeter_producers.wire.timings import Timed, read_timings

_CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_SERVERS_OWN_WORK = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "compaction"),
)


class _Response(Timed):
    model: Any = None
    status: Any = None
    usage: Any = None
    error: Any = None


class _ResponsesEvent(_Response):
    """An event of a stream or, without a type, a whole response."""

    type: str = ""
    delta: Any = None
    item: Any = None
    code: Any = None
    response: _Response | None = None


_decode = decoder(_ResponsesEvent)


class ResponsesParser(Parser):
    def __init__(self) -> None:
        super().__init__()
        self._has_summary = False

    def read(self, document: bytes) -> bool:
        reading, event = self.reading, _decode(document)
        if event.delta:
            if "reasoning" in event.type:
                reading.add_reasoning(event.delta)
                self._has_summary = "summary" in event.type
            else:
                reading.add_output(event.delta)
            return False
        if event.type == "response.output_item.added":
            # A tool call begins with its name.
            reading.add_output(member(event.item, "name"))
            reading.worked_unseen |= member(event.item, "type") in _SERVERS_OWN_WORK
        response = event.response or event
        if response.error or response.status == "failed" or event.type in ("error", "response.failed"):
            reading.error = response.error or reading.error or {"code": event.code}
        if event.type in _CLOSING_EVENTS:
            reading.complete = reading.closed = True
        reading.model = response.model or reading.model
        if usage := response.usage:
            reading.input_tokens = count(usage, "input_tokens")
            details = member(usage, "input_tokens_details")
            reading.cached_tokens = count(details, "cached_tokens")
            reading.cache_write_tokens = count(details, "cache_write_tokens")
            reading.output_tokens = count(usage, "output_tokens")
            reading.reasoning_tokens = count(member(usage, "output_tokens_details"), "reasoning_tokens")
            # Ollama sends its whole reasoning as a summary, and counts none.
            reading.worked_unseen |= self._has_summary and bool(reading.reasoning_tokens)
            read_timings(reading, response)
            read_timings(reading, event)
        return False
