"""Each server's four rates of work, fitted to the calls that it ran. No calibration is needed.

While a call runs, its server is busy. So the time from its first token to its end is its own steps, plus all the prompt
and context work that the server did meanwhile. That gives one equation for each call, and a least-squares fit with no
negative rate solves them.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from fleetmeter_core.work import Work, decode_seconds, prompt_seconds
from fleetmeter_warehouse.columns import Integers
from fleetmeter_warehouse.gpu.runs import Runs

Floats = np.ndarray
type Hourly = Callable[..., Floats]

# The first round cannot tell a wait inside the server from a slow prompt. Each one places the prompts for the next.
_ROUNDS = 3
# llama.cpp's default batch.
_CHUNK_TOKENS = 2048
# Beyond this a server was held up by something else than the prompt, such as loading its model.
_TIMED_OVER_FITTED_MAX = 10
# A reply may take this much longer than its steps took the others before the rest is put down to a wait.
_PACE_SLACK = 1.5
_FIRST_TOKEN_WEIGHT = 100
# A prompt is processed in chunks, between other calls' steps, so it is spread over more time than it takes.
_PROMPT_STRETCH = 1.5
# The equation of a prompt counts this much if other calls were decoding, since their steps in it are only estimated.
_SHARED_PROMPT_WEIGHT = 0.05
# Where the calls cannot tell steps from prompt tokens, as when all are alike, a step is taken for this many tokens.
_TOKENS_PER_STEP = 30
_PRIOR_WEIGHT = 1e-5
# Rates are cut to this many bits, so that the rounding in other servers' sums cannot move them.
_RATE_BITS = 14
_ONE_HOUR = np.zeros(1, np.int64)
# Each set of rates that may be above zero. Steps and prompt tokens come first in Work, and always are.
_CHOICES = np.array(
    [(True, True, *others) for others in product((False, True), repeat=2)]
    + [
        (True, False, False, False),
        (False, True, False, False),
        (True, False, True, True),
        (True, False, False, True),
        (False, True, True, False),
    ]
)


class Fit(NamedTuple):
    # For each server.
    rates: Work
    # For each call: the seconds that its prompt and its reply took the server, and when it worked on the prompt.
    prompt_s: Floats
    decode_s: Floats
    prompt_from_us: Floats
    prompt_until_us: Floats


def fit_work(runs: Runs, hour_starts: Integers = _ONE_HOUR) -> Fit:
    """Each hour's calls start at one of these places, and have servers of their own, numbered as they first appear.

    An hour's result depends on the order of its calls in its last digits, so give them in a fixed one. It does not
    depend on the other hours, since each running sum is taken for one hour at a time.
    """
    bounds = [*hour_starts.tolist(), len(runs.server)]
    hour, hourly = np.repeat(np.arange(len(hour_starts)), np.diff(bounds)), partial(_hourly, bounds)
    # An hour's servers are laid end to end on one axis of seconds, so that one pass over it serves them all.
    earliest_us = np.minimum.reduceat(runs.sent_us, hour_starts)
    span_us = np.maximum.reduceat(runs.finished_us, hour_starts) - earliest_us + 1_000_000
    origin_us = earliest_us[hour] - (runs.server - runs.server[hour_starts][hour]) * span_us[hour]
    sent, first, finished = ((times - origin_us) / 1e6 for times in (runs.sent_us, runs.first_us, runs.finished_us))
    work, length = runs.work, finished - sent
    # Until there are rates, a call with no first token is taken to spend half of its time on the prompt.
    began, first = sent, np.where(runs.has_first, first, sent + length / 2)
    timed = runs.timed_prompt_us > 0
    began, as_timed = np.where(timed, first - runs.timed_prompt_us / 1e6, began), runs
    for _ in range(_ROUNDS):
        together = hourly(_mean_decoding, first, finished, (work.steps > 0) | runs.open_ended)
        by_server = _solve(runs, *_equations(hourly, as_timed, sent, began, first, finished, together))
        rates = Work(*by_server[runs.server].T)
        prompt_s = prompt_seconds(work, rates)
        if timed.any():
            scale = np.where(timed, _timed_over_fitted(hourly, work, rates, began, first), 1)
            as_timed = runs._replace(work=work._replace(prompt=work.prompt * scale, attention=work.attention * scale))
            prompt_s = prompt_s * scale
        if not runs.has_first.all():
            earliest = sent + np.clip(_PROMPT_STRETCH * prompt_s, 0.001 * length, 0.999 * length)
            first = np.where(runs.has_first, first, earliest)
            # The pace of a long reply is the least blurred by a wait, and that of one with a first token not at all.
            weight = work.steps * np.where(runs.has_first, _FIRST_TOKEN_WEIGHT, 1) * runs.weighable
            waited = np.clip(
                hourly(_replies_began, work.steps, weight, first, finished), earliest, sent + 0.999 * length
            )
            first = np.where(runs.has_first | runs.open_ended, first, waited)
        began = np.where(timed, began, np.maximum(sent, first - _PROMPT_STRETCH * prompt_s - rates.steps - 0.001))
    # No part of a call takes more work than time. A cache hit that nobody reported shows here.
    prompt_s = np.minimum(prompt_s, np.where(runs.has_first, first, finished) - sent)
    decode_s = np.minimum(decode_seconds(work, rates, together), length - prompt_s)
    # A reply that gave no count is taken to have had its part of the time that no prompt took.
    [prompts_s] = hourly(_running_totals, began, first, np.stack([first, finished]), prompt_s)
    unreported_s = np.maximum(finished - first - np.diff(prompts_s, axis=0)[0], 0) / together * runs.open_ended
    return Fit(Work(*by_server.T), prompt_s, decode_s + unreported_s, began * 1e6 + origin_us, first * 1e6 + origin_us)


def _hourly(bounds: list[int], of_hour: Callable[..., Floats], *arrays: Floats) -> Floats:
    """The last axis of each array, and of the result, has the calls."""
    parts = [of_hour(*(array[..., start:end] for array in arrays)) for start, end in pairwise(bounds)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _timed_over_fitted(hourly: Hourly, work: Work, rates: Work, began: Floats, first: Floats) -> Floats:
    """What a server timed itself counts for more than the rates, which miss such things as a slow path for some sizes.

    That time also holds the prompts that it did together with this one, and a step for each chunk.
    """
    [fitted_s] = hourly(_running_totals, began, first, np.stack([began, first]), prompt_seconds(work, rates))
    timed_s = np.maximum(first - began - (1 + work.prompt // _CHUNK_TOKENS) * rates.steps, (first - began) / 2)
    return np.asarray(np.minimum(timed_s / np.maximum(np.diff(fitted_s, axis=0)[0], 1e-6), _TIMED_OVER_FITTED_MAX))


def _replies_began(steps: Floats, weight: Floats, first: Floats, finished: Floats) -> Floats:
    """All replies advance together, so one that lasted longer than its steps took the others was waiting to begin."""
    edges = np.concatenate([first, finished])
    order = np.argsort(edges, kind="stable")
    paced, weights, running = (
        np.cumsum(np.concatenate([values, -values])[order])[:-1]
        for values in (weight * steps / np.maximum(finished - first, 1e-4), weight, (weight > 0) * 1)
    )
    paces = np.where(running > 0, np.maximum(paced, 0) / np.maximum(weights, 0.5), 0)
    made = np.concatenate([[0], np.cumsum(np.diff(edges[order]) * (paces + 1e-6))])
    times = edges[order]
    made_at_end = np.interp(finished, times, made)
    made_at_start = made_at_end - steps * _PACE_SLACK
    began: Floats = np.interp(made_at_start, made, times)
    return began


def _equations(
    hourly: Hourly, runs: Runs, sent: Floats, began: Floats, first: Floats, finished: Floats, together: Floats
) -> tuple[Floats, Floats, Floats]:
    """For each call's reply and then for each one's prompt: each kind of work in it, its seconds and its weight."""
    work = runs.work
    start = np.where(runs.has_first, first, sent)
    times = np.stack([sent, start, finished])
    steps, context = hourly(_running_totals, first, finished, times, work.steps / together, work.context)
    prompt, attention = hourly(_running_totals, began, first, times, work.prompt, work.attention)
    in_prompt, in_reply = np.diff(np.stack([steps, prompt, attention, context], axis=1), axis=0).clip(0)
    # A call without a first token may also have waited through other calls' steps.
    in_reply[0] = np.where(runs.has_first, work.steps, np.maximum(work.steps, in_reply[0]))
    # Those steps are only estimated, so its equation counts for little unless nearly all are its own.
    sure = ((work.steps + 0.5) / (in_reply[0] + 0.5)) ** 8
    seconds = np.concatenate([finished - start, start - sent])
    counted = runs.weighable & ~runs.open_ended
    weights = np.concatenate([counted * sure, counted * np.where(in_prompt[0] < 0.5, 1, _SHARED_PROMPT_WEIGHT)])
    # A longer time has a larger error, about as its square root.
    return np.hstack([in_reply, in_prompt]), seconds, weights * (seconds > 0) / np.maximum(seconds, 0.01)


def _solve(runs: Runs, amounts: Floats, seconds: Floats, weights: Floats) -> Floats:
    """Each server's rates. It tries each set of them that may be above zero, and keeps the best with none below."""
    server, kinds = np.tile(runs.server, 2), range(len(Work._fields))
    weighted = amounts * weights
    normal = np.empty((int(server.max()) + 1, len(kinds), len(kinds)))
    for row in kinds:
        for column in kinds[row:]:
            normal[:, row, column] = normal[:, column, row] = np.bincount(server, weighted[row] * amounts[column])
    wanted = np.stack([np.bincount(server, weighted[kind] * seconds) for kind in kinds], axis=1)
    prior = np.array([1, -_TOKENS_PER_STEP, 0, 0])
    strength = _PRIOR_WEIGHT * (normal[:, 0, 0] + normal[:, 1, 1] / _TOKENS_PER_STEP**2)
    normal += strength[:, None, None] * np.outer(prior, prior)
    # The amounts differ by ten orders of magnitude, so each is scaled to about 1.
    scale = np.sqrt(np.diagonal(normal, axis1=1, axis2=2)) + 1e-30
    normal, wanted = normal / scale[:, :, None] / scale[:, None, :], np.asarray(wanted / scale)
    systems = normal[:, None] * (_CHOICES[:, :, None] & _CHOICES[:, None, :]) + 1e-7 * np.eye(len(kinds))
    solutions = np.linalg.solve(systems, (wanted[:, None] * _CHOICES)[..., None])[..., 0]
    explained = np.where((solutions >= 0).all(axis=2), (solutions * wanted[:, None]).sum(axis=2), -np.inf)
    mantissa, exponent = np.frexp(solutions[np.arange(len(normal)), explained.argmax(axis=1)] / scale)
    return np.asarray(np.ldexp(np.round(mantissa * 2**_RATE_BITS), exponent - _RATE_BITS))


def _running_totals(starts: Floats, ends: Floats, times: Floats, *amounts: Floats) -> Floats:
    """How much of each amount has been done by these times, if each call does its own evenly from start to end."""
    ends = np.maximum(ends, starts + 1e-4)
    edges = np.concatenate([starts, ends])
    order = edges.argsort(kind="stable")
    edges, lengths = edges[order], ends - starts
    gaps = (edges[1:] - edges[:-1]) * (np.where(order < len(starts), 1, -1).cumsum()[:-1] > 0)
    totals, done = np.empty((len(amounts), *times.shape)), np.zeros(len(edges))
    for total, amount in zip(totals, amounts, strict=True):
        pace = amount / lengths
        (np.concatenate([pace, -pace])[order].cumsum()[:-1] * gaps).cumsum(out=done[1:])
        total[:] = np.interp(times, edges, done)
    return totals


def _mean_decoding(first: Floats, finished: Floats, decodes: Floats) -> Floats:
    """The mean number of calls that shared each call's steps, itself included."""
    edges = np.concatenate([first, finished])
    order = np.argsort(edges, kind="stable")
    running = np.cumsum(np.concatenate([decodes * 1, decodes * -1])[order])[:-1]
    earned = np.zeros(len(edges))
    earned[order[1:]] = np.cumsum(np.diff(edges[order]) * (running > 0) / np.maximum(running, 1))
    own = earned[len(first) :] - earned[: len(first)]
    return np.asarray(np.maximum((finished - first) / np.maximum(own, 1e-9), 1) ** decodes)
