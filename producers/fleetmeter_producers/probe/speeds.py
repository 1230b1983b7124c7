"""From a probe's trials to a profile's speeds, by taking out the time that their contexts added."""

from typing import NamedTuple

from fleetmeter_core.events.capacity import Level
from fleetmeter_core.work import Work, decode_seconds, prompt_seconds

# A long context must slow a token by more than this to be told from noise.
SLOWDOWN_MIN = 1.04
# Context is only part of a token's time, so that time grows less than the context does.
CONTEXT_SHARE_MAX = 0.75


class Trial(NamedTuple):
    """One of several like calls that ran together, and its speeds."""

    work: Work
    prompt_tps: float
    decode_tps: float


def drags(short: Trial, long: Trial) -> tuple[float, float]:
    """The profile's `prompt_drag` and `decode_drag`, from two calls that each ran alone."""
    return (
        _drag(short.prompt_tps / long.prompt_tps, *(each.work.attention / each.work.prompt for each in (short, long))),
        _drag(short.decode_tps / long.decode_tps, *(each.work.context / each.work.steps for each in (short, long))),
    )


def _drag(slowdown: float, short_context: float, long_context: float) -> float:
    """Solve slowdown = (1 + drag * long context) / (1 + drag * short context)."""
    slowdown = min(slowdown, CONTEXT_SHARE_MAX * long_context / short_context)
    if slowdown < SLOWDOWN_MIN:
        return 0
    return min((slowdown - 1) / (long_context - slowdown * short_context), 1)


def rates_of(alone: Trial, prompt_drag: float, decode_drag: float) -> Work:
    """The rates with those drags that give this call the speeds that it had."""
    work, relative = alone.work, Work(1, 1, prompt_drag, decode_drag)
    step_s = work.steps / alone.decode_tps / decode_seconds(work, relative, 1)
    token_s = work.prompt / alone.prompt_tps / prompt_seconds(work, relative)
    return Work(step_s, token_s, token_s * prompt_drag, step_s * decode_drag)


def level_of(count: int, trial: Trial, rates: Work) -> Level:
    work = trial.work
    # Each step read the contexts of all the calls, but a server may do that faster for many than for one.
    context_s = count * decode_seconds(work, rates._replace(steps=0), count) / work.steps
    step_s = max(1 / trial.decode_tps - context_s, min(rates.steps, 1 / trial.decode_tps))
    prompt_tps = trial.prompt_tps * prompt_seconds(work, rates) / (work.prompt * rates.prompt)
    return Level(concurrency=count, prompt_tps=round(prompt_tps, 3), decode_tps=round(1 / step_s, 3))
