"""The demo's fleet: its servers, its tenants' work, and what they pay. Every figure is made up."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from fleetmeter_core.events.admission import Budget
from fleetmeter_core.events.chargeback import Adjustment, CostCenter, Markup
from fleetmeter_core.events.control import ControlEvent
from fleetmeter_core.events.finance import NodeCost
from fleetmeter_core.events.prices import Price
from fleetmeter_core.events.traffic import LOCAL_PROVIDER, Locality
from fleetmeter_producers.simulated.engine import ServerProfile

# The node whose proxy relays the remote calls.
GATEWAY = "gateway"
CLOUD = "cloudco"
CODER, CHAT, CLOUD_LARGE, CLOUD_MINI = "qwen3-coder", "gpt-oss-20b", "atlas-large", "atlas-mini"


@dataclass(frozen=True, kw_only=True)
class DemoServer:
    # A local server's node, or a remote one's credential.
    name: str
    profile: ServerProfile
    hardware: str | None = None
    quantization: str | None = None
    per_gpu_hour: Decimal | None = None
    watts_max: int = 0
    memory_gb: int = 0
    # Its turns at its model's runs, against the other servers'.
    share: int = 1
    # For so long its retries have been doing their whole prefill again.
    retries_miss_cache_for: timedelta = timedelta()

    @property
    def model(self) -> str:
        return self.profile.models[0]

    @property
    def is_local(self) -> bool:
        return self.profile.cloud_calls_max is None

    @property
    def locality(self) -> Locality:
        return "local" if self.is_local else "remote"

    @property
    def node(self) -> str:
        return self.name if self.is_local else GATEWAY

    @property
    def provider(self) -> str:
        return LOCAL_PROVIDER if self.is_local else CLOUD

    @property
    def credential(self) -> str | None:
        return None if self.is_local else self.name


@dataclass(frozen=True, kw_only=True)
class DemoWorkload:
    """Runs of agents that work side by side. Each agent's prompt grows with every step."""

    tenant: str
    job: str
    model: str
    runs_per_day: float
    agents: int
    steps: int
    prompt_tokens: int
    reply_tokens: int
    # Runs gather around this hour of the day, in UTC.
    peak_hour: float
    spread_hours: float = 3.5
    weekend_share: float = 0.45
    # Each run is one of these users'.
    users: tuple[str, ...]
    project: str


SERVERS = (
    DemoServer(
        name="h200-1",
        profile=ServerProfile(models=(CODER,), slots=12, prompt_tps=2300, decode_tps=52, slowdown=0.04),
        hardware="H200",
        quantization="Q8_0",
        per_gpu_hour=Decimal("4.40"),
        watts_max=700,
        memory_gb=141,
        share=11,
    ),
    DemoServer(
        name="h200-2",
        profile=ServerProfile(models=(CODER,), slots=2, prompt_tps=2000, decode_tps=45, slowdown=0.04),
        hardware="H200",
        quantization="Q8_0",
        per_gpu_hour=Decimal("4.40"),
        watts_max=700,
        memory_gb=141,
        share=5,
    ),
    DemoServer(
        name="l4-1",
        profile=ServerProfile(models=(CODER,), slots=8, prompt_tps=520, decode_tps=11.5, slowdown=0.06),
        hardware="L4",
        quantization="Q8_0",
        per_gpu_hour=Decimal("0.80"),
        watts_max=72,
        memory_gb=24,
    ),
    DemoServer(
        name="a100-1",
        profile=ServerProfile(models=(CHAT,), slots=8, prompt_tps=3400, decode_tps=31, slowdown=0.05),
        hardware="A100",
        quantization="MXFP4",
        per_gpu_hour=Decimal("1.90"),
        watts_max=400,
        memory_gb=80,
        retries_miss_cache_for=timedelta(days=2),
    ),
    DemoServer(
        name="cloudco-prod",
        profile=ServerProfile(models=(CLOUD_LARGE,), cloud_calls_max=20, prompt_tps=9000, decode_tps=68, slowdown=0),
    ),
    DemoServer(
        name="cloudco-batch",
        profile=ServerProfile(
            models=(CLOUD_MINI,), cloud_calls_max=9, retry_after_s=2, prompt_tps=14_000, decode_tps=95, slowdown=0
        ),
    ),
)

# fmt: off
WORKLOADS = (
    DemoWorkload(tenant="acme", job="code-review", model=CODER, runs_per_day=42, agents=4, steps=14,
             prompt_tokens=6000, reply_tokens=1100, peak_hour=11, users=("ana", "ana", "bo", "chen"), project="atlas"),
    DemoWorkload(tenant="acme", job="nightly-refactor", model=CODER, runs_per_day=9, agents=4, steps=28,
             prompt_tokens=9000, reply_tokens=1400, peak_hour=1, spread_hours=2.2, weekend_share=1,
             users=("ci",), project="legacy"),
    DemoWorkload(tenant="initech", job="test-writer", model=CODER, runs_per_day=26, agents=4, steps=12,
             prompt_tokens=4000, reply_tokens=1200, peak_hour=19, users=("dara", "eli"), project="billing"),
    DemoWorkload(tenant="globex", job="support-chat", model=CHAT, runs_per_day=520, agents=1, steps=6,
             prompt_tokens=2600, reply_tokens=520, peak_hour=16, spread_hours=5, weekend_share=0.7,
             users=("web", "web", "mobile"), project="helpdesk"),
    DemoWorkload(tenant="northwind", job="research", model=CLOUD_LARGE, runs_per_day=30, agents=3, steps=9,
             prompt_tokens=7000, reply_tokens=900, peak_hour=13, users=("fay", "gus"), project="markets"),
    DemoWorkload(tenant="globex", job="ticket-digest", model=CLOUD_MINI, runs_per_day=4, agents=14, steps=22,
             prompt_tokens=3000, reply_tokens=700, peak_hour=7, spread_hours=4, weekend_share=0.8,
             users=("scheduler",), project="reports"),
    DemoWorkload(tenant="umbrella", job="contract-review", model=CHAT, runs_per_day=160, agents=1, steps=1,
             prompt_tokens=30_000, reply_tokens=150, peak_hour=10, users=("hana", "ivo"), project="legal"),
)
# fmt: on

# This tenant gets a budget that its history has nearly spent.
SHORT_OF_MONEY = "northwind"
_COST_CENTERS = {"acme": "engineering", "initech": "engineering", "globex": "support"}


def decisions(since: datetime) -> list[ControlEvent]:
    """What an admin would have set. The chat model has no price, so its calls are due at their GPU cost."""

    def cloud_price(model: str, per_million_input: Decimal) -> Price:
        return Price(
            provider=CLOUD,
            model=model,
            valid_from=since,
            per_million_input=per_million_input,
            per_million_cached=per_million_input / 10,
            per_million_output=per_million_input * 5,
        )

    return [
        Price(provider=LOCAL_PROVIDER, model=CODER, valid_from=since, per_second=Decimal("0.0008")),
        cloud_price(CLOUD_LARGE, Decimal(3)),
        cloud_price(CLOUD_MINI, Decimal("0.8")),
        *(
            NodeCost(node=server.node, per_gpu_hour=server.per_gpu_hour, valid_from=since)
            for server in SERVERS
            if server.per_gpu_hour is not None
        ),
        *(CostCenter(tenant=tenant, cost_center=name, valid_from=since) for tenant, name in _COST_CENTERS.items()),
        Markup(tenant="northwind", percent=Decimal(10), valid_from=since),
        Adjustment(entry="outage", month=f"{since:%Y-%m}", tenant="acme", amount=Decimal(-50), reason="An outage"),
        Budget(tenant="acme", per="month", limit=Decimal(3500)),
        Budget(tenant="acme", user="ana", per="day", limit=Decimal(120)),
        Budget(tenant="globex", per="day", limit=Decimal(60)),
    ]
