"""Anthropic's Messages."""

from typing import Any

from fleetmeter_producers.wire.counts import TokenCounts, fill_counts, named_counts, summed
from fleetmeter_producers.wire.reply import Parser, count, decoder, member
from fleetmeter_producers.wire.timings import Timed, read_timings

_SERVERS_OWN_WORK = ("server_tool_use", "mcp_tool_use", "compaction", "fallback")


class _MessagesEvent(Timed):
    """An event of a stream, or a whole message."""

    type: Any = None
    id: Any = None
    model: Any = None
    message: Any = None
    content: Any = None
    content_block: Any = None
    delta: dict[str, Any] | None = None
    usage: Any = None
    error: Any = None


_decode = decoder(_MessagesEvent)


class MessagesParser(Parser):
    def read(self, document: bytes) -> bool:
        reading, event = self.reading, _decode(document)
        if event.type == "content_block_delta" and event.delta:
            reading.add_output(event.delta.get("text") or event.delta.get("partial_json"))
            reading.add_reasoning(event.delta.get("thinking"))
            return False
        if event.type == "content_block_start":
            self._read_block(event.content_block)
        for block in event.content if type(event.content) is list else ():
            self._read_block(block)
        if event.error:
            reading.error = event.error
        if event.type == "message_stop":
            reading.close()
        elif member(event.delta, "stop_reason"):
            reading.complete = reading.finished = True
        reading.id = reading.id or event.id or member(event.message, "id")
        reading.model = event.model or member(event.message, "model") or reading.model
        if usage := event.usage or member(event.message, "usage"):
            self._read_usage(usage)
            if type(steps := member(reading.usage, "iterations")) is list:
                self._read_steps(steps)
        read_timings(reading, event)
        return False

    def _read_block(self, block: Any) -> None:
        reading = self.reading
        reading.add_output(member(block, "text") or member(block, "input") or member(block, "name"))
        reading.add_reasoning(member(block, "thinking"))
        reading.worked_unseen |= member(block, "type") in _SERVERS_OWN_WORK

    def _read_steps(self, steps: list[Any]) -> None:
        """The top-level counts leave out steps that are billed: compaction, an advisor, a model that gave up."""
        reading = self.reading
        # A model that declined before any output is mostly not billed.
        billed = [step for step in steps if count(step, "output_tokens")]
        answers = [step for step in billed if step.get("type") != "advisor_message"]
        model = next((step["model"] for step in answers if step.get("model")), None)
        own = [step for step in answers if step.get("model") in (None, model)]
        fallbacks = [step for step in answers if step.get("model") not in (None, model)]
        others = fallbacks + [step for step in billed if step.get("type") == "advisor_message"]
        counts = summed(map(named_counts, own))
        # After a fallback the top-level tokens are those of the model that took over.
        for name, tokens in self._counts.items():
            if not fallbacks or name == "web_searches":
                counts[name] = max(counts.get(name, 0), tokens)
        fill_counts(reading, counts)
        reading.model = model or reading.model
        if others:
            reading.advisor, reading.advisor_model = TokenCounts(), others[0].get("model")
            fill_counts(reading.advisor, summed(map(named_counts, others)))
            # A call has room for one further model, at whose price a third is then counted.
            reading.doubtful |= any(step.get("model") != reading.advisor_model for step in others)
