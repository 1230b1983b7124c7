from typing import Annotated

import msgspec
from msgspec import Meta

from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.fields import Gpus, Name, Tokens
from fleetmeter_core.work import Work

CONCURRENCY_MAX = 1024

Concurrency = Annotated[int, Meta(ge=1, le=CONCURRENCY_MAX)]
Speed = Annotated[float, Meta(ge=0.001, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Level(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The speeds of each call while so many run at once, before the time that their contexts add."""

    concurrency: Concurrency
    prompt_tps: Speed
    decode_tps: Speed


class RetryTrial(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """A long prompt that was cancelled late in its prefill, and sent again at once."""

    prompt_tokens: Tokens
    reprocessed_tokens: Tokens
    # True if the server reports no cache hits, so that the tokens come from the times.
    estimated: bool
    # The retry's time to its first token, over that of a first attempt.
    cost_ratio: Annotated[float, Meta(ge=0, le=1000)]


class Profile(ControlEvent, tag="profile", kw_only=True):
    """How fast a model is on some hardware at some quantization."""

    subject_fields = ("model", "hardware", "quantization", "node")
    unaudited_fields = ("levels",)

    model: Name
    hardware: Name | None = None
    quantization: Name | None = None
    # The node whose price applies, where known.
    node: Name | None = None
    levels: Annotated[tuple[Level, ...], Meta(min_length=1, max_length=CONCURRENCY_MAX)]
    # The longest prompt that was measured.
    prompt_tokens_max: Tokens
    # What each token of context adds, as a share of the time of one prompt token and of one step at the first level.
    prompt_drag: Share = 0
    decode_drag: Share = 0
    # The share of its speed that decoding loses while another call's prompt is processed.
    prefill_stall: Share = 0
    retry: RetryTrial | None = None
    # The tokens that all running calls may hold together, and the cards that the server runs on, where known.
    kv_cache_tokens: Tokens | None = None
    gpus: Gpus | None = None

    def __post_init__(self) -> None:
        counts = [level.concurrency for level in self.levels]
        if counts != sorted(set(counts)):
            raise ValueError("a profile's levels must be in order of rising concurrency")

    @property
    def rates(self) -> Work:
        """The seconds that each kind of work takes at the first level."""
        step_s, token_s = 1 / self.levels[0].decode_tps, 1 / self.levels[0].prompt_tps
        return Work(step_s, token_s, token_s * self.prompt_drag, step_s * self.decode_drag)
