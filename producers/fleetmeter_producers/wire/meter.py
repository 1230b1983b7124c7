"""Finds the documents in a reply's bytes, wherever those are split, and notes when output arrived."""

from typing import Literal

from fleetmeter_producers.wire.errors import error_in
from fleetmeter_producers.wire.reply import Parser

Framing = Literal["sse", "ndjson", "whole"]

# A longer body or line is relayed unread, and its tokens are estimated.
DOCUMENT_BYTES_MAX = 256 * 2**20
_ERROR_BYTES_MAX = 2**16
DEFERRED_PIECES_MAX = 16
_DEFERRED_PIECE_BYTES_MAX = 2**11
# What is left of an event without these bytes is its outline.
_FILLING = bytes(set(range(256)) - set(b'"{}[]\n'))
_NEWLINE = ord("\n")


def framing_of(content_type: bytes) -> Framing:
    if b"event-stream" in content_type:
        return "sse"
    return "ndjson" if b"ndjson" in content_type else "whole"


class Meter:
    def __init__(self, parser: Parser, framing: Framing, *, hide_usage: bool = False) -> None:
        self.reading = parser.reading
        self.streamed = framing != "whole"
        self.hides_usage = hide_usage and framing == "sse"
        # An arrival is one piece of bytes that held any output.
        self.arrivals = self.outputs_in_first_arrival = 0
        self.first_output_at = self.last_output_at = 0.0
        self._parser = parser
        self._sse = framing == "sse"
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._hid_last_line = False
        # Pieces that have passed unread, with their times, and the outline of the last piece that was only output.
        self._deferred: list[tuple[bytes, float]] = []
        self._output_outline: bytes | None = None

    @property
    def awaits_only_usage(self) -> bool:
        """Whether the model has finished, which it has once a whole reply begins to come."""
        return self.reading.finished if self.streamed else self._unread_bytes > 0

    def defer(self, data: bytes, now: float) -> bool:
        """Keep a piece for later and return True, if it looks like one more token. Otherwise it must be fed.

        Between two tokens the parser drops out of the CPU's caches, so reading a dozen together costs far less.
        """
        deferred = self._deferred
        if (
            self._output_outline
            and len(data) <= _DEFERRED_PIECE_BYTES_MAX
            and data.translate(None, _FILLING) == self._output_outline
            and data[-1] == _NEWLINE
        ):
            deferred.append((data, now))
            if len(deferred) >= DEFERRED_PIECES_MAX:
                self.catch_up()
            return True
        return False

    def catch_up(self) -> None:
        """Bring the reading up to date with the pieces that were deferred."""
        for data, at in self._deferred:
            self._read_lines(data, at)
        self._deferred.clear()

    def feed(self, data: bytes, now: float) -> bytes:
        """Return what the client gets: `data` itself or, where usage is hidden, the other whole lines so far."""
        if not self.streamed:
            self._keep(data)
            return data
        self.catch_up()
        self._output_outline = None
        if not self._unread and data.endswith(b"\n"):
            # Nearly every piece of a stream is whole lines.
            reading, arrivals = self.reading, self.arrivals
            shown = self._read_lines(data, now)
            if self.arrivals > arrivals and shown == data and not (reading.finished or reading.error):
                self._output_outline = data.translate(None, _FILLING)
        else:
            lines, newline, rest = data.rpartition(b"\n")
            shown = self._read_lines(self._take_unread() + lines + newline, now) if newline else b""
            shown += self._keep(rest)
        return shown if self.hides_usage else data

    def finish(self, now: float) -> bytes:
        """The reply has ended. Return what the client has yet to get."""
        rest = self._take_unread()
        if not self.streamed:
            self._read(rest)
            if len(rest) <= _ERROR_BYTES_MAX and self.reading.input_tokens is None and not self.reading.error:
                self.reading.error = error_in(rest)
            self.reading.complete = True
            return b""
        self.catch_up()
        shown = self._read_lines(rest, now)
        return shown if self.hides_usage else b""

    def _keep(self, piece: bytes) -> bytes:
        """Add to the document that has yet to end. Return all of it, if it has grown too long to keep."""
        if piece:
            self._unread.append(piece)
            self._unread_bytes += len(piece)
        return self._take_unread() if self._unread_bytes > DOCUMENT_BYTES_MAX else b""

    def _take_unread(self) -> bytes:
        pieces, self._unread, self._unread_bytes = self._unread, [], 0
        return b"".join(pieces)

    def _read_lines(self, lines: bytes, now: float) -> bytes:
        outputs_before = self.reading.outputs
        shown = []
        for line in lines.splitlines(keepends=True):
            if not self._sse:
                self._read(line)
            elif line.startswith(b"data:"):
                self._hid_last_line = self._read(line[5:].strip())
                if self._hid_last_line:
                    continue
            elif self._hid_last_line:
                self._hid_last_line = False
                if line.isspace():
                    continue
            shown.append(line)
        if self.reading.outputs > outputs_before:
            if not self.arrivals:
                self.first_output_at, self.outputs_in_first_arrival = now, self.reading.outputs
            self.arrivals += 1
            self.last_output_at = now
        return b"".join(shown)

    def _read(self, document: bytes) -> bool:
        try:
            return self._parser.read(document)
        except ValueError, RecursionError:
            # It is still the client's to judge, and a count that is missed is estimated.
            return False
