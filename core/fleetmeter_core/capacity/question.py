"""What `size` is asked. The command's options and the route's parameters both come from here."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal


def _option(description: str, low: float | None = None, high: float | None = None) -> Any:
    return field(default=None, metadata={"description": description, "ge": low, "le": high})


@dataclass(frozen=True)
class Question:
    model: str | None = _option("Default: the local model with the most calls, or the one last probed")
    hardware: str | None = _option("Take the speeds of this hardware")
    quantization: str | None = _option("Take the speeds of this quantization")
    node: str | None = _option("Take the speeds and the price of this node")
    speeds_from: Literal["profile", "calls"] | None = _option("Default: the newest profile if there is one")
    agents: int | None = _option("Size for so many agents, each waiting for its reply", 1, 10_000)
    think_s: float | None = _option("An agent's pause between two calls. Default: 0", 0, 86_400)
    growth: float | None = _option("Size for the recorded traffic times this. Default: 1", 0.001, 10_000)
    prompt_tokens: int | None = _option("Of each call. Default: as recorded", 1, 10**8)
    cached_tokens: int | None = _option("The part of those that the cache serves. Default: 0", 0, 10**8)
    output_tokens: int | None = _option("Of each call. Default: as recorded", 1, 10**7)
    spread: float | None = _option("Let those sizes range this share either way. Default: 0", 0, 1)
    retry_rate: float | None = _option("The share of requests sent twice. Default: as recorded, else 0.02", 0, 1)
    first_token_s: float | None = _option("The target for p95 first token, queue included", 0.001, 86_400)
    latency_s: float | None = _option("The target for a whole call's p95 time", 0.001, 86_400)
    slots: int | None = _option("Use so many slots a node", 1, 1024)
    kv_cache_tokens: int | None = _option("That one node's KV cache holds. Default: as its server says", 1, 10**12)
    nodes: int | None = _option("Predict for so many nodes, instead of finding the fewest", 1, 100_000)
    per_gpu_hour: Decimal | None = _option("Default: the node's price", 0, 10**9)  # noqa: RUF009
    gpus: int | None = _option("In each node. Default: as its server or the node has, else 1", 1, 10_000)
    against: str | None = _option("A priced cloud model to break even against, as PROVIDER/MODEL")
