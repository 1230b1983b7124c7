"""What each call made its server do, and when, as far as its events tell."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fleetmeter_core.work import Work, work_of
from fleetmeter_warehouse.columns import Flags, Integers, flags, integers

RUN_COLUMNS = (
    *("outcome", "operation", "sent_at", "ended_at", "input_tokens", "cached_tokens", "output_tokens"),
    *("tokens_estimated", "first_token_ms", "prompt_ms", "decode_ms", "source", "inferred_cached_tokens"),
)
# A call that ends this long after its server's last token was waiting for its reader. Less is the network.
_READER_PAUSE_MIN_US = 500_000
# Without the server's own timings, a reply this many times slower than the server's others was waiting too.
_READER_SLOWDOWN_MIN = 3
_NO_OUTPUT = pa.array(["embeddings", "rerank"])


class Runs(NamedTuple):
    """An array for each field, with an entry for each call. Times are microseconds since 1970."""

    # The server that it ran on, numbered from 0.
    server: Integers
    sent_us: Integers
    # When the prompt was done, if `has_first`. Otherwise the same as `finished_us`.
    first_us: Integers
    # When the server was done, which a slow reader does not move.
    finished_us: Integers
    has_first: Flags
    # How long before that the server says that it took up the prompt. NaN if it does not say.
    timed_prompt_us: np.ndarray
    work: Work
    # It has token counts to be weighed by.
    weighable: Flags
    # It was cut off before it said how much it had generated.
    open_ended: Flags


def runs_of(calls: pa.Table, server: Integers) -> Runs:
    """`calls` have RUN_COLUMNS, and a `sent_at` before their `ended_at`."""
    sent_us, ended_us = integers(calls["sent_at"]), integers(calls["ended_at"])
    input_tokens, output_tokens = integers(calls["input_tokens"]), integers(calls["output_tokens"])
    reported = integers(calls["cached_tokens"])
    # A server that reports no hits may still say 0.
    cached = np.minimum(np.where(reported > 0, reported, integers(calls["inferred_cached_tokens"])), input_tokens)
    work = work_of(*(tokens.astype(float) for tokens in (input_tokens, cached, output_tokens)))
    answered = flags(pc.equal(calls["outcome"], "ok"))
    generates = ~flags(pc.is_in(calls["operation"], _NO_OUTPUT))
    open_ended = ~answered & generates & flags(calls["output_tokens"].is_null())

    first_token_us, decode_us = (calls[name].to_numpy() * 1000 for name in ("first_token_ms", "decode_ms"))
    from_stream = flags(pc.equal(calls["source"], "stream"))
    # The proxy gives a stream no prompt time if its first output came after hidden reasoning or a whole tool call.
    came_late = from_stream & answered & flags(calls["prompt_ms"].is_null()) & ~flags(calls["tokens_estimated"])
    was_held_up = from_stream & answered & ~came_late & np.isnan(decode_us)
    length_us = (ended_us - sent_us).astype(float)
    measured_us = first_token_us + decode_us
    usual_us = _usual_decode_us(server, work.steps, decode_us)
    with np.errstate(invalid="ignore"):
        paused = length_us - measured_us > _READER_PAUSE_MIN_US
        slowed = was_held_up & (length_us - first_token_us > _READER_SLOWDOWN_MIN * usual_us + _READER_PAUSE_MIN_US)
    length_us = np.maximum(np.where(paused, measured_us, np.where(slowed, first_token_us + usual_us, length_us)), 1)

    by_server = ~np.isnan(decode_us) & (~from_stream | np.isnan(first_token_us))
    prompt_us = np.where(by_server, length_us - decode_us, np.where(came_late, np.nan, first_token_us))
    prompt_us = np.where((work.steps == 0) & ~open_ended, length_us, prompt_us)
    has_first = ~np.isnan(prompt_us)
    finished_us = sent_us + length_us.astype(np.int64)
    first_us = sent_us + np.clip(np.where(has_first, prompt_us, length_us), 1, length_us).astype(np.int64)
    weighable = flags(calls["input_tokens"].is_valid()) & (input_tokens + output_tokens > 0)
    timed = flags(pc.equal(calls["source"], "server")) & has_first & weighable
    told_us, waited_us = calls["prompt_ms"].to_numpy() * 1000, first_us - sent_us
    told_us = np.minimum(told_us, waited_us)
    timed_prompt_us = np.where(timed, told_us, np.nan)
    return Runs(server, sent_us, first_us, finished_us, has_first, timed_prompt_us, work, weighable, open_ended)


def _usual_decode_us(server: Integers, steps: np.ndarray, decode_us: np.ndarray) -> np.ndarray:
    """How long each reply would take at its server's mean pace. NaN if that server measured none."""
    timed = ~np.isnan(decode_us)
    with np.errstate(invalid="ignore", divide="ignore"):
        pace_us = np.bincount(server, np.where(timed, decode_us, 0)) / np.bincount(server, steps * timed)
    pace_us[~np.isfinite(pace_us)] = np.nan
    usual_us: np.ndarray = steps * pace_us[server]
    return usual_us
