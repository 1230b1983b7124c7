"""Replies of which only the counts matter: embeddings, rerank, scores, transcripts, and paths without a parser."""

from typing import Any

import msgspec

from fleetmeter_producers.wire.reply import Parser, count, decoder, is_list, member


class _Document(msgspec.Struct):
    model: Any = None
    usage: Any = None
    error: Any = None
    # Cohere's shapes have their counts in these.
    meta: Any = None
    delta: Any = None
    # SGLang's own.
    meta_info: Any = None
    # A transcript, whole or in pieces.
    text: Any = None
    choices: Any = None


# SGLang answers a rerank or a batch with a bare list.
_decode_list, _decode_one = decoder(list[_Document]), decoder(_Document)


class UsageParser(Parser):
    def __init__(self, replies: int = 1) -> None:
        super().__init__(replies)
        # These streams have no last event in common, so one is whole if the server ends it without an error.
        self.reading.complete = True

    def read(self, document: bytes) -> bool:
        reading = self.reading
        if is_list(document):
            counts = [count(each.meta_info, "prompt_tokens") or 0 for each in _decode_list(document)]
            reading.input_tokens = sum(counts) or None
            return False
        reply = _decode_one(document)
        reading.model, reading.error = reply.model or reading.model, reply.error or reading.error
        usage = reply.usage or member(reply.delta, "usage") or reply.meta or reply.meta_info
        # The last event of a transcript has all of its text again.
        if not (usage and reading.outputs):
            reading.add_output(reply.text or _piece(reply))
        if usage:
            self._read_usage(member(usage, "billed_units") or usage)
            # Some rerank servers give only a total.
            reading.input_tokens = reading.input_tokens or reading.total_tokens
        return False


def _piece(event: _Document) -> object:
    """The output in one event of a stream."""
    if isinstance(event.choices, list) and event.choices:
        return member(member(event.choices[0], "delta"), "content")
    return (
        event.delta
        if isinstance(event.delta, str)
        else member(member(member(event.delta, "message"), "content"), "text")
    )
