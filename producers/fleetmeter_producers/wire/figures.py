"""From a reading to a call's tokens and speeds. A figure that would mislead is None."""

import msgspec

from fleetmeter_core.events.fields import TOKENS_MAX
from fleetmeter_core.events.traffic import Call, Timing
from fleetmeter_producers.wire.errors import pushback_status
from fleetmeter_producers.wire.meter import Meter
from fleetmeter_producers.wire.reply import Reading
from fleetmeter_producers.wire.request import ModelRequest

# Over fewer tokens a rate measures overhead. The time to a first token holds more of it than a server's own timing.
PROMPT_TOKENS_MIN = 8
STREAM_PROMPT_TOKENS_MIN = 32
DECODE_TOKENS_MIN = 4
# Output that arrives faster than this was held back somewhere and came as a burst.
STREAM_DECODE_MIN_MS = 10
DURATION_MIN_MS = 0.1
# An inferred cache hit is rough, so the rest of the prompt gives a speed only if the hit is a small part.
INFERRED_HIT_SHARE_MAX = 0.25
RATE_MAX = 1e9
# A word takes at least one token. A count is disbelieved only far beyond that, since a few tokenizers join words.
WORDS_PER_TOKEN_MAX = 2
WORDS_SLACK = 16


def fill_tokens(call: Call, request: ModelRequest, reading: Reading) -> None:
    """Use the server's counts. Estimate those that it did not give, or that cannot be right."""
    input_tokens, output_tokens = reading.input_tokens, reading.output_tokens
    did_nothing = input_tokens is None and not output_tokens and not reading.outputs
    if did_nothing and reading.error and (reading.complete or pushback_status(reading.error)):
        # The server turned the call away, as it would with an error's status.
        return
    call.tokens_estimated = reading.doubtful
    if not request.format.generates:
        input_tokens, output_tokens = max(input_tokens or 0, reading.total_tokens or 0) or None, None
    elif not _is_output_counted(request, reading):
        # Of an unstreamed reply that never came, nothing is known.
        if reading.outputs or (request.streamed and not reading.complete):
            output_tokens = max(output_tokens or 0, reading.output_tokens_guess)
        call.tokens_estimated |= output_tokens is not None
    if input_tokens is None:
        input_tokens = request.guess_input_tokens()
        if (total := reading.total_tokens) and total > (output_tokens or 0):
            # What neither the prompt nor the text accounts for is reasoning that was not shown.
            input_tokens = min(input_tokens or total, total - (output_tokens or 0))
            output_tokens = total - input_tokens
        call.tokens_estimated |= input_tokens is not None
    elif reading.uncounted_choices > 0:
        # Each choice is charged for its prompt.
        scaled = input_tokens * reading.choices // (reading.choices - reading.uncounted_choices)
        guess = (request.guess_input_tokens() or 0) * request.choices if request.prompts > 1 else 0
        input_tokens, call.tokens_estimated = max(scaled, guess), True
    # A part that is larger than its whole would get the event rejected.
    if input_tokens is not None:
        call.input_tokens = input_tokens = min(input_tokens, TOKENS_MAX)
        if reading.cached_tokens is not None:
            call.cached_tokens = min(reading.cached_tokens, input_tokens)
        if reading.cache_write_tokens is not None:
            call.cache_write_tokens = min(reading.cache_write_tokens, input_tokens - (call.cached_tokens or 0))
    if output_tokens is not None:
        call.output_tokens = output_tokens = min(output_tokens, TOKENS_MAX)
        if reading.reasoning_tokens is not None:
            call.reasoning_tokens = min(reading.reasoning_tokens, output_tokens)


def _is_output_counted(request: ModelRequest, reading: Reading) -> bool:
    """Whether the server's count covers all of the output that came."""
    if reading.output_tokens is None or not reading.complete or reading.uncounted_choices > 0:
        return False
    # With `echo` the text begins with the prompt.
    if request.terms and "echo" in request.terms:
        return True
    words_max = reading.output_tokens * WORDS_PER_TOKEN_MAX + WORDS_SLACK
    is_zero = not reading.output_tokens and reading.outputs > 0
    return reading.outputs_counted >= reading.outputs and reading.words <= words_max and not is_zero


class Observed(msgspec.Struct, gc=False):
    """What the proxy saw of a call, beside its reply."""

    # When the server began on it, by the clock that the meter was given.
    began_at: float
    # How much of the prompt began a recent one too, for a server that does not report its cache hits.
    repeated_share: float | None = None
    # A slow client held the stream up, so its pace is not the server's.
    held_up: bool = False


def fill_speeds(timing: Timing, call: Call, meter: Meter, observed: Observed) -> None:
    reading = meter.reading
    if meter.arrivals:
        timing.first_token_ms = thousandths(max(meter.first_output_at - observed.began_at, 0) * 1000)
    if observed.repeated_share is not None and _may_hide_a_cache_hit(call) and reading.input_tokens is not None:
        timing.inferred_cached_tokens = int((call.input_tokens or 0) * observed.repeated_share)
    prompt_tokens = _processed_prompt_tokens(timing, call, reading)
    server = reading.timings
    if server and (server.prompt_ms or server.decode_ms):
        timing.source, timing.prompt_ms, timing.decode_ms = "server", server.prompt_ms, server.decode_ms
        # A server times only one choice of several.
        if prompt_tokens >= PROMPT_TOKENS_MIN and reading.choices == 1:
            timing.prompt_tps = tokens_per_second(prompt_tokens, server.prompt_ms)
        # The first token comes with the prompt, so n tokens take n - 1 steps.
        if (tokens := server.decode_tokens or call.output_tokens or 0) >= DECODE_TOKENS_MIN:
            timing.decode_tps = tokens_per_second(tokens - 1, server.decode_ms)
    elif meter.arrivals:
        timing.source = "stream"
        if not (call.tokens_estimated or reading.worked_unseen):
            _fill_from_stream(timing, call, meter, prompt_tokens, observed.held_up)


def _may_hide_a_cache_hit(call: Call) -> bool:
    # Ollama's Responses say 0 where its other formats say nothing.
    return call.cached_tokens is None or (call.cached_tokens == 0 and call.operation == "responses")


def _processed_prompt_tokens(timing: Timing, call: Call, reading: Reading) -> int:
    """The prompt tokens that were not in the cache, or 0 if that is not known well enough."""
    if reading.input_tokens is None or call.input_tokens is None:
        return 0
    inferred = timing.inferred_cached_tokens or 0
    if inferred > call.input_tokens * INFERRED_HIT_SHARE_MAX:
        return 0
    return call.input_tokens - (call.cached_tokens or inferred)


def _fill_from_stream(timing: Timing, call: Call, meter: Meter, prompt_tokens: int, held_up: bool) -> None:
    reading = meter.reading
    hidden = 0 if reading.showed_reasoning else call.reasoning_tokens or 0
    shown = (call.output_tokens or 0) - hidden
    # A tool call that is sent once it is whole, or hidden reasoning, puts decoding before the first output.
    gradual = meter.arrivals >= DECODE_TOKENS_MIN
    if not hidden and (gradual or shown <= reading.outputs + 1):
        timing.prompt_ms = timing.first_token_ms
        if prompt_tokens >= STREAM_PROMPT_TOKENS_MIN:
            timing.prompt_tps = tokens_per_second(prompt_tokens, timing.prompt_ms)
    decode_ms = (meter.last_output_at - meter.first_output_at) * 1000
    if gradual and not held_up and shown >= DECODE_TOKENS_MIN and decode_ms >= STREAM_DECODE_MIN_MS:
        timing.decode_ms = thousandths(decode_ms)
        after_first_arrival = shown * (1 - meter.outputs_in_first_arrival / reading.outputs)
        timing.decode_tps = tokens_per_second(after_first_arrival / reading.choices, decode_ms)


def tokens_per_second(tokens: float, duration_ms: float | None) -> float | None:
    if duration_ms is None or duration_ms < DURATION_MIN_MS:
        return None
    rate = tokens * 1000 / duration_ms
    return thousandths(rate) if rate <= RATE_MAX else None


def thousandths(figure: float) -> float:
    """Three times as fast as `round(figure, 3)`, which goes through decimal digits."""
    return round(figure * 1000) / 1000
