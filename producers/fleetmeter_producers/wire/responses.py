"""OpenAI's Responses."""

from typing import Any

from fleetmeter_producers.wire.reading import Parser, count, decoder, member
from fleetmeter_producers.wire.timings import Timed, read_timings

_CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _Response(Timed):
    model: Any = None
    status: Any = None
    usage: Any = None
    error: Any = None


class _Event(_Response):
    """An event of a stream or, without a type, a whole response."""

    type: str = ""
    delta: Any = None
    item: Any = None
    response: _Response | None = None


_decode = decoder(_Event)


class ResponsesParser(Parser):
    def read(self, document: bytes) -> bool:
        reading, event = self.reading, _decode(document)
        if event.delta:
            (reading.add_reasoning if "reasoning" in event.type else reading.add_output)(event.delta)
            return False
        if event.type == "response.output_item.added":
            # A tool call begins with its name.
            reading.add_output(member(event.item, "name"))
        response = event.response or event
        if response.error or response.status == "failed" or event.type in ("error", "response.failed"):
            reading.failed = True
        if event.type in _CLOSING_EVENTS:
            reading.complete = reading.closed = True
        if usage := response.usage:
            reading.model = response.model
            reading.input_tokens = count(usage, "input_tokens")
            reading.cached_tokens = count(usage, "input_tokens_details", "cached_tokens")
            reading.cache_write_tokens = count(usage, "input_tokens_details", "cache_write_tokens")
            reading.output_tokens = count(usage, "output_tokens")
            reading.reasoning_tokens = count(usage, "output_tokens_details", "reasoning_tokens")
            read_timings(reading, response)
            read_timings(reading, event)
        return False
