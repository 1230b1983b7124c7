"""What the cards and the model servers say of themselves. A sample sums up the time from its start to its end."""

from typing import Annotated

from msgspec import Meta

from fleetmeter_core.events.capacity import Share
from fleetmeter_core.events.fields import WRONG_CLOCK_LEAD_MAX, Event, Name, Rate, Time, Tokens, doc
from fleetmeter_core.events.kind import EventKind

# A card that only drives a screen shows a few percent.
WORKING_UTILIZATION_MIN = 0.05

Bytes = Annotated[int, Meta(ge=0, le=2**50)]
Watts = Annotated[float, Meta(ge=0, le=100_000)]
Joules = Annotated[float, Meta(ge=0, le=1e12)]
Celsius = Annotated[float, Meta(ge=0, le=1000)]


class GpuSample(Event, tag="gpu_sample", kw_only=True, gc=False):
    node: Annotated[Name, doc("The node that holds the GPU")]
    gpu: Annotated[Name, doc("The GPU's UUID. With node and ended_at, it identifies the sample")]
    started_at: Annotated[Time, doc("When the sampled time began")]
    ended_at: Annotated[Time, doc("When it ended")]
    hardware: Annotated[Name | None, doc("The card's name, as its driver gives it")] = None
    source: Annotated[Name | None, doc("Where the readings come from: nvml or dcgm")] = None
    utilization: Annotated[Share | None, doc("The share of the time in which the GPU ran a kernel, from 0 to 1")] = None
    memory_used_bytes: Annotated[Bytes | None, doc("The mean memory in use")] = None
    memory_total_bytes: Annotated[Bytes | None, doc("All the memory that the card has")] = None
    power_watts: Annotated[Watts | None, doc("The mean power draw")] = None
    power_limit_watts: Annotated[Watts | None, doc("The power limit in force")] = None
    default_power_limit_watts: Annotated[Watts | None, doc("The power limit that the card came with")] = None
    energy_joules: Annotated[
        Joules | None, doc("Energy used in this time: by the card's counter, or else its power")
    ] = None
    temperature_celsius: Annotated[Celsius | None, doc("The mean temperature")] = None
    throttle_reasons: Annotated[
        Name | None, doc("What held the clocks down, with commas between: thermal, power_cap, power_brake")
    ] = None
    heat_throttled_share: Annotated[Share | None, doc("The share of the time in which heat held the clocks down")] = (
        None
    )
    power_throttled_share: Annotated[Share | None, doc("The share of the time in which power did")] = None


class ServerSample(Event, tag="server_sample", kw_only=True, gc=False):
    node: Annotated[Name, doc("The node that runs the server")]
    upstream: Annotated[Name, doc("The server, by its name in the settings")]
    model: Annotated[Name, doc("The model, by the name in the server's metrics")]
    started_at: Annotated[Time, doc("When the sampled time began")]
    ended_at: Annotated[Time, doc("When it ended")]
    running_calls: Annotated[Rate | None, doc("The mean number of calls that the server was working on")] = None
    waiting_calls: Annotated[Rate | None, doc("The mean number of calls that waited inside it")] = None
    kv_cache_usage: Annotated[Share | None, doc("The mean share of the KV cache in use, from 0 to 1")] = None
    kv_cache_tokens: Annotated[Tokens | None, doc("How many tokens the KV cache holds")] = None
    preemptions: Annotated[Tokens | None, doc("How often in this time it took a running call's cache away")] = None


GPU_SAMPLE = EventKind(
    GpuSample,
    view="gpu_samples",
    comment="One row for each GPU and each sampled stretch of time.",
    time="ended_at",
    identity=("node", "gpu"),
    start="started_at",
    # A node with a wrong clock dates its calls and its samples alike, so they still fit together.
    logged_lead_max=WRONG_CLOCK_LEAD_MAX,
)
SERVER_SAMPLE = EventKind(
    ServerSample,
    view="server_samples",
    comment="One row for each model on a vLLM or SGLang server and each sampled stretch of time.",
    time="ended_at",
    identity=("node", "upstream", "model"),
    start="started_at",
    logged_lead_max=WRONG_CLOCK_LEAD_MAX,
)
