"""Embeddings and rerank, which have a prompt and no output."""

from typing import Any

import msgspec

from fleetmeter_producers.wire.reply import Parser, count, decoder


class _Reply(msgspec.Struct):
    model: Any = None
    usage: Any = None
    error: Any = None


_decode = decoder(_Reply)


class EmbeddingsParser(Parser):
    def read(self, document: bytes) -> bool:
        reading, reply = self.reading, _decode(document)
        reading.model, reading.error = reply.model, reply.error
        # Some rerank servers give only a total. No input is empty, so a 0 means that the server did not count.
        reading.input_tokens = count(reply.usage, "prompt_tokens") or count(reply.usage, "total_tokens") or None
        return False
