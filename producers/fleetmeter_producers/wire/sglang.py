"""SGLang's own /generate."""

from typing import Any

import msgspec

from fleetmeter_producers.wire.reply import Parser, ServerTimings, count, decoder, duration_ms, is_list, member


class _Generation(msgspec.Struct, gc=False):
    meta_info: Any = None
    error: Any = None


_decode_list, _decode_one = decoder(list[_Generation]), decoder(_Generation)
_TOTALS = {"prompt_tokens": "input_tokens", "cached_tokens": "cached_tokens", "completion_tokens": "output_tokens"}


class SglangParser(Parser):
    """A batch has a generation for each prompt and each sample. Every event has its own generation's counts so far."""

    def __init__(self, replies: int = 1) -> None:
        super().__init__(replies)
        self._so_far: dict[tuple[str, str], int] = {}
        self._unfinished: set[str] = set()

    def read(self, document: bytes) -> bool:
        reading = self.reading
        if document == b"[DONE]":
            reading.close()
            return False
        for place, generation in enumerate(_decode_list(document) if is_list(document) else [_decode_one(document)]):
            reading.error = generation.error or reading.error
            if meta := generation.meta_info:
                self._read_meta(f"{place} {member(meta, 'id')}", meta)
        return False

    def _read_meta(self, generation: str, meta: Any) -> None:
        reading = self.reading
        for name, total in _TOTALS.items():
            if (tokens := count(meta, name)) is not None:
                added = max(tokens - self._so_far.get((generation, name), 0), 0)
                self._so_far[generation, name] = self._so_far.get((generation, name), 0) + added
                setattr(reading, total, (getattr(reading, total) or 0) + added)
        reading.outputs = reading.outputs_counted = reading.outputs + 1
        finish = member(meta, "finish_reason")
        (self._unfinished.discard if finish else self._unfinished.add)(generation)
        reading.complete = reading.finished = not self._unfinished
        if member(finish, "type") == "abort":
            reading.error = {"message": finish.get("message"), "code": finish.get("status_code")}
        # Of a batch's waits only the shortest is a time in which the server did nothing for the call.
        if (queued_ms := duration_ms(meta, "queue_time", 1000)) is not None:
            shortest = reading.timings.queued_ms if reading.timings else None
            reading.timings = ServerTimings(queued_ms if shortest is None else min(shortest, queued_ms))
