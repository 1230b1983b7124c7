"""What fleetmeter.toml can say."""

import platform
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from fleetmeter_core.events.fields import Name
from fleetmeter_core.events.finance import Currency, Idle, LocalCalls
from fleetmeter_core.settings.admission import AimdSettings, CoordinatorSettings, PoolSettings
from fleetmeter_core.settings.api import ApiSettings
from fleetmeter_core.settings.ingest import IngestSettings
from fleetmeter_core.settings.kafka import KafkaSettings
from fleetmeter_core.settings.proxy import ProxySettings, Upstream, check_upstreams
from fleetmeter_core.settings.sampler import SamplerSettings
from fleetmeter_core.settings.section import Section
from fleetmeter_core.times import time_zone


class LedgerSettings(Section, kw_only=True, frozen=True):
    # s3://BUCKET/PREFIX. Without it the ledger is in the data folder.
    url: Annotated[str, Meta(pattern="^s3://[^/]+")] | None = None
    # Calls lose their users, keys and tags once their month is closed, and this many whole months have followed it.
    detail_months: Annotated[int, Meta(ge=0, le=1200)] | None = None


class BillingSettings(Section, kw_only=True, frozen=True):
    """What a new ledger starts with. After that the ledger's own values hold, and these must agree with them."""

    currency: Currency | None = None
    timezone: Name | None = None
    issuer: Name | None = None
    local_calls: LocalCalls | None = None
    idle: Idle | None = None

    def __post_init__(self) -> None:
        time_zone(self.timezone or "UTC")

    @property
    def stated(self) -> dict[str, str]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}


class Settings(Section, kw_only=True, frozen=True):
    data: str = "fleetmeter-data"
    node: Name = msgspec.field(default_factory=platform.node)
    upstream: tuple[Upstream, ...] = ()
    proxy: ProxySettings = ProxySettings()
    sampler: SamplerSettings = SamplerSettings()
    api: ApiSettings = ApiSettings()
    ingest: IngestSettings = IngestSettings()
    coordinator: CoordinatorSettings = msgspec.field(default=CoordinatorSettings(), name="edge")
    pool: PoolSettings = PoolSettings()
    aimd: AimdSettings = AimdSettings()
    kafka: KafkaSettings = KafkaSettings()
    ledger: LedgerSettings = LedgerSettings()
    billing: BillingSettings = BillingSettings()

    def __post_init__(self) -> None:
        check_upstreams(self.upstream)

    @property
    def data_dir(self) -> Path:
        return Path(self.data).absolute()

    @property
    def spool_dir(self) -> Path:
        return self.data_dir / "spool"
