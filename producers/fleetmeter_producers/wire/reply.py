"""What a reply has said about itself so far, and the checks on the numbers in it."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from fleetmeter_core.events.fields import DURATION_MAX, TOKENS_MAX

CHARACTERS_PER_TOKEN = 4
# Most servers send one token in each event, and few tokens are longer than this.
TOKEN_CHARACTERS_MAX = 16

_DURATION_MAX_MS = DURATION_MAX.total_seconds() * 1000
_NUMBERS = (int, float)


class ServerTimings(msgspec.Struct, gc=False):
    queued_ms: float | None = None
    prompt_ms: float | None = None
    decode_ms: float | None = None
    # The tokens that decode_ms covers, where that is not the whole reply.
    decode_tokens: int | None = None


class Reading(msgspec.Struct, gc=False):
    model: Any = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    timings: ServerTimings | None = None
    # Pieces of text, reasoning or tool output, and a guess at the tokens in them.
    outputs: int = 0
    output_tokens_guess: int = 0
    showed_reasoning: bool = False
    # The server spent time that the stream does not show: on a tool of its own, or on reasoning that it only summed up.
    worked_unseen: bool = False
    choices: int = 1
    # The model has stopped; the format's last event has come.
    complete: bool = False
    closed: bool = False
    # What the server said went wrong, after a status that said nothing had.
    error: Any = None

    def add_output(self, text: object) -> None:
        if text:
            size = len(text if isinstance(text, str) else str(text))
            self.outputs += 1
            self.output_tokens_guess += 1 if size <= TOKEN_CHARACTERS_MAX else size // CHARACTERS_PER_TOKEN

    def add_reasoning(self, text: object) -> None:
        if text:
            self.showed_reasoning = True
            self.add_output(text)


class Parser:
    """Reads one reply: each event of a stream, or the whole body of any other."""

    def __init__(self) -> None:
        self.reading = Reading()

    def read(self, document: bytes) -> bool:
        """Return whether the document holds usage and nothing else. Raise ValueError if it is not in the format."""
        raise NotImplementedError


def decoder[Shape](shape: type[Shape]) -> Callable[[bytes], Shape]:
    """Decode only the fields of `shape`, which costs a token's event about a microsecond."""
    strict = msgspec.json.Decoder(shape).decode

    def decode(document: bytes) -> Shape:
        try:
            return strict(document)
        except ValueError:
            # Servers written in Python send -Infinity as a log-probability, which must not cost a call its usage.
            return msgspec.convert(json.loads(document.decode(errors="replace")), shape)

    return decode


def member(parent: Any, name: str) -> Any:
    return parent.get(name) if type(parent) is dict else None


def count(parent: Any, name: str) -> int | None:
    """A member that is a token count, or None if what is there cannot be one."""
    value: Any = parent.get(name) if type(parent) is dict else None
    return int(value) if type(value) in _NUMBERS and 0 <= value <= TOKENS_MAX else None


def duration_ms(parent: Any, name: str, unit_ms: float = 1) -> float | None:
    value: Any = parent.get(name) if type(parent) is dict else None
    return value * unit_ms if type(value) in _NUMBERS and 0 <= value <= _DURATION_MAX_MS / unit_ms else None
