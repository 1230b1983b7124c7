"""Chat Completions and Completions."""

from typing import Any

import msgspec

from fleetmeter_core.events.fields import Count
from fleetmeter_producers.wire.reply import Parser, count, decoder, member
from fleetmeter_producers.wire.timings import Timed, read_timings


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


class _ChatEvent(Timed):
    model: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    prompt_progress: Any = None


_decode = decoder(_ChatEvent)


class ChatParser(Parser):
    def __init__(self) -> None:
        super().__init__()
        self._last_choice: int | None = None
        self._finished_choices: set[int | None] = set()
        self._output_tokens_by_choice: dict[int | None, int] = {}
        self._has_usage = False

    def read(self, document: bytes) -> bool:
        reading = self.reading
        if document == b"[DONE]":
            reading.complete = reading.closed = True
            return False
        event = _decode(document)
        for choice in event.choices or ():
            self._read_choice(choice)
        if event.error:
            reading.error = event.error
        if event.usage:
            self._read_usage(event)
        # llama.cpp's progress events carry an earlier call's timings.
        if (event.timings or event.metrics or event.stats) and not event.prompt_progress:
            if not self._has_usage:
                reading.output_tokens = None
            read_timings(reading, event)
        reading.model = event.model or reading.model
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
        if choice.index:
            reading.choices = max(reading.choices, choice.index + 1)
        if choice.finish_reason:
            self._last_choice = choice.index
            self._finished_choices.add(choice.index)
            reading.complete = len(self._finished_choices) >= reading.choices

    def _read_usage(self, event: _ChatEvent) -> None:
        reading, usage = self.reading, event.usage
        input_tokens, output_tokens = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        # Ollama sends zeros before the real counts.
        if not input_tokens and not output_tokens:
            return
        self._has_usage = True
        if details := usage.get("completion_tokens_details"):
            reading.reasoning_tokens = count(details, "reasoning_tokens")
            # Some gateways leave reasoning out of completion_tokens, which their total gives away.
            with_reasoning = (output_tokens or 0) + (reading.reasoning_tokens or 0)
            if reading.reasoning_tokens and count(usage, "total_tokens") == (input_tokens or 0) + with_reasoning:
                output_tokens = with_reasoning
        if event.timings and output_tokens is not None:
            # llama.cpp counts each choice apart, as it finishes. Other servers end with the total.
            self._output_tokens_by_choice[self._last_choice] = output_tokens
            output_tokens = sum(self._output_tokens_by_choice.values())
        reading.input_tokens, reading.output_tokens = input_tokens, output_tokens
        # Of vLLM's running counts, only the first and the last have these.
        if details := usage.get("prompt_tokens_details"):
            reading.cached_tokens = count(details, "cached_tokens")
            reading.cache_write_tokens = count(details, "created_cache_tokens") or count(details, "cache_write_tokens")
