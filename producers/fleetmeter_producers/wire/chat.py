"""Chat Completions and Completions."""

from typing import Any

import msgspec

from fleetmeter_core.events.fields import Count
from fleetmeter_producers.wire.reply import Parser, count, decoder, member
from fleetmeter_producers.wire.timings import Timed, read_timings

# The server gave up on the choice, as vLLM, SGLang, OpenRouter, DeepSeek and Z.ai say it.
_FAILURES = ("abort", "error", "insufficient_system_resource", "network_error")


class _Output(msgspec.Struct, gc=False):
    content: Any = None
    refusal: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[Any] | None = None
    function_call: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: Count | None = None
    delta: _Output | None = None
    message: _Output | None = None
    text: Any = None
    finish_reason: Any = None
    error: Any = None
    usage: Any = None  # Moonshot


class _ChatEvent(Timed):
    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    prompt_progress: Any = None
    service_tier: Any = None
    x_groq: Any = None


_decode = decoder(_ChatEvent)


class ChatParser(Parser):
    def __init__(self, replies: int = 1) -> None:
        super().__init__(replies)
        self._finished_choices: set[int | None] = set()
        self._counted_choices = 0

    def read(self, document: bytes) -> bool:
        reading = self.reading
        if document == b"[DONE]":
            reading.close()
            return False
        event = _decode(document)
        usage = event.usage
        for choice in event.choices or ():
            self._read_choice(choice)
            usage = usage or choice.usage
        if event.error:
            reading.error = event.error
        if event.x_groq:
            usage = usage or member(event.x_groq, "usage")
        if usage:
            if event.timings and count(usage, "completion_tokens") == count(event.timings, "predicted_n"):
                self._read_one_choices_usage(usage, event)
            else:
                self._read_usage(usage)
                reading.uncounted_choices = 0
        # llama.cpp's progress events carry an earlier call's timings.
        if (event.timings or event.metrics or event.stats) and not event.prompt_progress:
            if not any(self._counts.values()):
                reading.output_tokens = None
                reading.uncounted_choices = reading.choices - 1
            read_timings(reading, event)
        reading.id, reading.model = reading.id or event.id, event.model or reading.model
        reading.service_tier = event.service_tier or reading.service_tier
        return bool(event.usage) and not event.choices and not event.error

    def _read_choice(self, choice: _Choice) -> None:
        reading = self.reading
        if output := choice.delta or choice.message:
            reading.add_output(output.content or output.refusal or output.function_call)
            if reasoning := output.reasoning_content or output.reasoning:
                reading.add_reasoning(reasoning)
            for call in output.tool_calls or ():
                function = member(call, "function")
                reading.add_output(member(function, "arguments") or member(function, "name") or call)
        else:
            reading.add_output(choice.text)
        if choice.index and choice.index >= reading.choices:
            reading.choices, reading.complete = choice.index + 1, False
        if choice.finish_reason:
            self._finished_choices.add(choice.index)
            reading.complete = len(self._finished_choices) >= reading.choices
            reading.finished = reading.complete and reading.choices >= self._replies
            if choice.error or choice.finish_reason in _FAILURES:
                reading.error = choice.error or {"message": f"The reply ended with {choice.finish_reason!r}."}

    def _read_one_choices_usage(self, usage: Any, event: _ChatEvent) -> None:
        """llama.cpp counts each choice of a stream as it finishes, and only the first of a whole reply."""
        reading, choices = self.reading, event.choices or ()
        if 0 < self._counted_choices < len(self._finished_choices):
            self._add_usage(usage)
        elif self._counted_choices <= 1:
            self._read_usage(usage)
        self._counted_choices = min(self._counted_choices + 1, len(self._finished_choices))
        reading.uncounted_choices = reading.choices - max(self._counted_choices, 1)
        if len(choices) > 1 and all(choice.finish_reason == "length" for choice in choices):
            # All of them ran to the same limit.
            reading.output_tokens_guess = (reading.output_tokens or 0) * len(choices)
