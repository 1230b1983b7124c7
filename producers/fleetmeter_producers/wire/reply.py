"""What a reply has said about itself so far, and the checks on the numbers in it."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from fleetmeter_core.events.fields import DURATION_MAX, TOKENS_MAX
from fleetmeter_producers.wire.counts import NamedCounts, TokenCounts, fill_counts, named_counts, summed, updated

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


class Reading(TokenCounts, gc=False):
    id: Any = None
    model: Any = None
    timings: ServerTimings | None = None
    # Pieces of text, reasoning or tool output, a guess at the tokens in them, and the words among them.
    outputs: int = 0
    output_tokens_guess: int = 0
    words: int = 0
    # How many of those pieces had come when the server last counted its output.
    outputs_counted: int = 0
    showed_reasoning: bool = False
    # The server spent time that the stream does not show: on a tool of its own, or on reasoning that it only summed up.
    worked_unseen: bool = False
    choices: int = 1
    # Choices that the counts leave out, since llama.cpp counts each by itself.
    uncounted_choices: int = 0
    # Every choice so far has stopped; so have all that were asked for; the format's last event has come.
    complete: bool = False
    finished: bool = False
    closed: bool = False
    # What the server said went wrong, after a status that said nothing had.
    error: Any = None
    # For what is charged besides tokens: the usage object as it came, and what the rest of the reply says.
    usage: dict[str, Any] | None = None
    service_tier: Any = None
    tool_uses: dict[str, int] | None = None
    advisor: TokenCounts | None = None
    advisor_model: Any = None

    def add_output(self, text: object) -> None:
        if not text:
            return
        self.outputs += 1
        if type(text) is not str:
            self.output_tokens_guess += max(len(str(text)) // CHARACTERS_PER_TOKEN, 1)
        elif len(text) <= TOKEN_CHARACTERS_MAX:
            self.output_tokens_guess += 1
            if text[0] == " ":
                self.words += 1
        else:
            self.output_tokens_guess += len(text) // CHARACTERS_PER_TOKEN
            # A run of spaces may be a single token.
            self.words += text.count(" ") - 2 * text.count("  ")

    def add_reasoning(self, text: object) -> None:
        if text:
            self.showed_reasoning = True
            self.add_output(text)

    def close(self) -> None:
        self.complete = self.finished = self.closed = True


class Parser:
    """Reads one reply: each event of a stream, or the whole body of any other."""

    def __init__(self, replies: int = 1) -> None:
        """`replies` is how many choices the request asked for, over all of its prompts."""
        self.reading = Reading()
        self._replies = replies
        self._counts: NamedCounts = {}

    def read(self, document: bytes) -> bool:
        """Return whether the document holds usage and nothing else. Raise ValueError if it is not in the format."""
        raise NotImplementedError

    def _read_usage(self, usage: Any) -> None:
        """Take a usage object that has the running totals of the whole reply."""
        if type(usage) is dict:
            reading, named = self.reading, named_counts(usage)
            if reading.usage:
                usage = reading.usage | {name: value for name, value in usage.items() if value is not None}
            reading.usage = usage
            self._counts = updated(self._counts, named) if self._counts else named
            fill_counts(reading, self._counts)
            if named.get("output") or named.get("total"):
                reading.outputs_counted = reading.outputs

    def _add_usage(self, usage: Any) -> None:
        """Take a usage object that has the counts of one more choice."""
        self._counts = summed((self._counts, named_counts(usage)))
        fill_counts(self.reading, self._counts)
        self.reading.outputs_counted = self.reading.outputs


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


def is_list(document: bytes) -> bool:
    return document[:64].lstrip().startswith(b"[")


def member(parent: Any, name: str) -> Any:
    return parent.get(name) if type(parent) is dict else None


def count(parent: Any, name: str) -> int | None:
    """A member that is a token count, or None if what is there cannot be one."""
    value: Any = parent.get(name) if type(parent) is dict else None
    return int(value) if type(value) in _NUMBERS and 0 <= value <= TOKENS_MAX else None


def duration_ms(parent: Any, name: str, unit_ms: float = 1) -> float | None:
    value: Any = parent.get(name) if type(parent) is dict else None
    return value * unit_ms if type(value) in _NUMBERS and 0 <= value <= _DURATION_MAX_MS / unit_ms else None
