"""The work that a call causes on a server that batches. GPU cost, `diagnose` and `size` all go by this model.

There are four kinds of work, and a model on a server has one rate for each. A prompt takes the whole device while the
replies stand still. A step makes one token for every reply at once, so its fixed time is shared among them.
"""

from typing import Any, NamedTuple

# A number for one call, or an array of them: the arithmetic is the same.
Amount = Any


class Work(NamedTuple):
    """How much of each kind a call causes or, as rates, the seconds that one unit of each takes."""

    # Decode steps. Divide a call's own by the mean number of calls that were decoding with it.
    steps: Amount
    # Prompt tokens that the cache did not hold.
    prompt: Amount
    # Each of those attends to all the tokens before it.
    attention: Amount
    # Each step reads the call's whole context.
    context: Amount


def work_of(input_tokens: Amount, cached_tokens: Amount, output_tokens: Amount) -> Work:
    uncached = input_tokens - cached_tokens
    # The prompt's own pass gives the first token.
    steps = (output_tokens - 1) * (output_tokens > 0)
    return Work(steps, uncached, uncached * (cached_tokens + uncached / 2), steps * (input_tokens + output_tokens / 2))


def prompt_seconds(work: Work, rates: Work) -> Amount:
    return work.prompt * rates.prompt + work.attention * rates.attention


def decode_seconds(work: Work, rates: Work, decoding_together: Amount) -> Amount:
    return work.steps * rates.steps / decoding_together + work.context * rates.context
