"""OpenAI's Responses."""

from typing import Any

from fleetmeter_producers.wire.reply import Parser, decoder, is_list, member
from fleetmeter_producers.wire.timings import Timed, read_timings

_CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_SERVERS_OWN_WORK = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "compaction"),
)
# The tools that have a fee, which the usage does not count.
_TOOL_FEES = {
    "web_search_call": "web_searches",
    "file_search_call": "file_searches",
    "code_interpreter_call": "code_executions",
    "image_generation_call": "image_generations",
}


class _Response(Timed):
    id: Any = None
    model: Any = None
    status: Any = None
    service_tier: Any = None
    output: Any = None
    usage: Any = None
    error: Any = None


class _ResponsesEvent(_Response):
    """An event of a stream or, without a type, a whole response."""

    type: str = ""
    delta: Any = None
    item: Any = None
    code: Any = None
    response: _Response | None = None


_decode, _decode_list = decoder(_ResponsesEvent), decoder(list[_Response])


class ResponsesParser(Parser):
    def __init__(self, replies: int = 1) -> None:
        super().__init__(replies)
        self._has_summary = False
        self._responses_ended = 0
        # Items that came as events, and come again in the closing one.
        self._has_items = False
        self._containers: set[str] = set()

    def read(self, document: bytes) -> bool:
        # llama.cpp takes `n` here too, and then sends a response for each choice.
        if is_list(document):
            for response in _decode_list(document):
                self._read_response(response, ended=True)
            return False
        reading, event = self.reading, _decode(document)
        if event.delta:
            if "reasoning" in event.type:
                reading.add_reasoning(event.delta)
                self._has_summary = "summary" in event.type
            elif event.type != "response.audio.delta":
                reading.add_output(event.delta)
        elif event.type == "response.output_item.added":
            # A tool call begins with its name.
            reading.add_output(member(event.item, "name"))
            reading.worked_unseen |= member(event.item, "type") in _SERVERS_OWN_WORK
        elif event.type == "response.output_item.done":
            self._has_items = True
            self._count_tool_use(event.item)
        else:
            if event.type in ("error", "response.failed"):
                reading.error = event.error or reading.error or {"code": event.code}
            self._read_response(event.response or event, ended=not event.type or event.type in _CLOSING_EVENTS)
            if event.response:
                read_timings(reading, event)
        return False

    def _read_response(self, response: _Response, *, ended: bool) -> None:
        reading = self.reading
        if response.error or response.status in ("failed", "cancelled"):
            reading.error = response.error or reading.error or {"message": f"The response is {response.status}."}
        reading.id, reading.model = response.id or reading.id, response.model or reading.model
        reading.service_tier = response.service_tier or reading.service_tier
        if ended and type(response.output) is list:
            self._read_items(response.output)
        if response.usage:
            is_further_choice = 0 < self._responses_ended < self._replies
            (self._add_usage if is_further_choice else self._read_usage)(response.usage)
            # Ollama sends its whole reasoning as a summary, and counts none.
            reading.worked_unseen |= self._has_summary and bool(reading.reasoning_tokens)
            read_timings(reading, response)
        if ended:
            self._responses_ended += 1
            reading.complete, reading.choices = True, min(self._responses_ended, self._replies)
            if self._responses_ended >= self._replies:
                reading.close()

    def _read_items(self, items: list[Any]) -> None:
        reading = self.reading
        has_text = reading.outputs > 0
        for item in items:
            if not self._has_items:
                self._count_tool_use(item)
            # A compaction hands the user's own messages back.
            if not has_text and member(item, "role") in (None, "assistant"):
                reading.add_output(member(item, "arguments"))
                for part in content if type(content := member(item, "content")) is list else ():
                    reading.add_output(member(part, "text"))

    def _count_tool_use(self, item: Any) -> None:
        quantity = _TOOL_FEES.get(str(member(item, "type")))
        if quantity is None or member(item, "status") == "failed":
            return
        # Opening a page that a search has found is free, and code is billed by its container.
        if member(member(item, "action"), "type") in ("open_page", "find", "find_in_page"):
            return
        if container := member(item, "container_id"):
            if str(container) in self._containers:
                return
            self._containers.add(str(container))
        uses = self.reading.tool_uses = self.reading.tool_uses or {}
        uses[quantity] = uses.get(quantity, 0) + 1
