"""Replies of which only the counts matter: embeddings, rerank, scores, transcripts, and paths without a parser."""

from typing import Any

import msgspec

from fleetmeter_producers.wire.reply import Parser, count, decoder, member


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
    def __init__(self) -> None:
        super().__init__()
        # These streams have no last event in common, so one is whole if the server ends it without an error.
        self.reading.complete = True

    def read(self, document: bytes) -> bool:
        reading = self.reading
        if document[:64].lstrip().startswith(b"["):
            counts = [count(each.meta_info, "prompt_tokens") or 0 for each in _decode_list(document)]
            reading.input_tokens = sum(counts) or None
            return False
        reply = _decode_one(document)
        reading.model, reading.error = reply.model or reading.model, reply.error or reading.error
        usage = reply.usage or member(reply.delta, "usage") or reply.meta or reply.meta_info
        if not usage:
            reading.add_output(reply.text or _piece(reply))
            return False
        usage = member(usage, "billed_units") or usage
        output_tokens = count(usage, "completion_tokens") or count(usage, "output_tokens")
        # Some rerank servers give only a total. No input is empty, so a 0 means that the server did not count.
        total = None if output_tokens else count(usage, "total_tokens")
        reading.input_tokens = count(usage, "prompt_tokens") or count(usage, "input_tokens") or total or None
        if reading.input_tokens is None:
            reading.add_output(reply.text)
        else:
            reading.output_tokens = output_tokens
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
