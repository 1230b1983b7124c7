"""Makes one whole reply of a stream of Chat or Completions.

A whole reply from llama.cpp counts only its first choice, and a stream counts each. So a call for several choices is
sent as a stream, and its client gets what that adds up to.
"""

from typing import Any

import msgspec

from fleetmeter_producers.wire.chat import ChatParser

# These come in pieces. Any other text, such as a role, is the same each time.
_JOINED = frozenset(("content", "reasoning_content", "text", "name", "arguments"))


class AssemblingParser(ChatParser):
    def __init__(self, replies: int = 1) -> None:
        super().__init__(replies)
        self._reply: dict[str, Any] = {}

    def read(self, document: bytes) -> bool:
        only_usage = super().read(document)
        if document != b"[DONE]":
            _merge(self._reply, msgspec.json.decode(document))
        return only_usage

    def whole_reply(self) -> bytes:
        reply, reading = self._reply, self.reading
        choices = reply["choices"] = sorted(reply.get("choices") or (), key=lambda choice: choice.get("index") or 0)
        for choice in choices:
            if "delta" in choice:
                reply["object"] = "chat.completion"
                message = choice["message"] = choice.pop("delta") or {}
                message.setdefault("role", "assistant")
                message["content"] = message.get("content") or ""
                for call in message.get("tool_calls") or ():
                    call.pop("index", None)
        input_tokens, output_tokens = reading.input_tokens or 0, reading.output_tokens or 0
        reply["usage"] = {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": reading.cached_tokens or 0},
        }
        return msgspec.json.encode(reply)


def _merge(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    for name, value in piece.items():
        before = whole.get(name)
        if type(before) is dict and type(value) is dict:
            _merge(before, value)
        elif type(before) is list and type(value) is list:
            _merge_items(before, value)
        elif type(before) is str and type(value) is str and name in _JOINED:
            whole[name] = before + value
        elif before is None or value is not None:
            whole[name] = value


def _merge_items(items: list[Any], more: list[Any]) -> None:
    """Choices and tool calls go on under their `index`. Log-probabilities have none, and are appended."""
    for item in more:
        same = (each for each in reversed(items) if type(each) is dict and each.get("index") == item["index"])
        if type(item) is dict and "index" in item and (before := next(same, None)):
            _merge(before, item)
        else:
            items.append(item)
